// Reductions on the host, with the arithmetic of _device/reduction.py. The compiler vectorizes the loops.

#include <math.h>
#include <stdint.h>
#include <string.h>

// In the order of TYPES and OPS in _calls/codes.py.
enum { BOOL = 1, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128 };
enum { SUM = 1, PROD, MAX, MIN, LAND, LOR, LXOR, BAND, BOR, BXOR };
static const uint8_t ITEMSIZE[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};

// The loader picks the version that the CPU can run.
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

// NumPy's arrays need not be aligned. The result may be an operand, but never overlaps one.
#define LOOP(TYPE, EXPRESSION)                                        \
    {                                                                 \
        typedef TYPE __attribute__((aligned(1), may_alias)) Item;     \
        _Pragma("GCC ivdep") for (size_t i = 0; i < nbytes / sizeof(TYPE); i++) { \
            TYPE a = ((const Item *)left)[i], b = ((const Item *)right)[i];       \
            ((Item *)out)[i] = EXPRESSION;                            \
        }                                                             \
        return;                                                       \
    }

#define INTEGERS(BITS)                                                                             \
    case I##BITS:                                                                                  \
        if (op == MAX) LOOP(int##BITS##_t, a > b ? a : b)                                          \
        if (op == MIN) LOOP(int##BITS##_t, a < b ? a : b)                                          \
        /* The other ops give the same bits on the unsigned type, where overflow is defined. */    \
        __attribute__((fallthrough));                                                              \
    case U##BITS:                                                                                  \
        switch (op) {                                                                              \
            case SUM: LOOP(uint##BITS##_t, a + b)                                                  \
            case PROD: LOOP(uint##BITS##_t, 1u * a * b)                                            \
            case MAX: LOOP(uint##BITS##_t, a > b ? a : b)                                          \
            case MIN: LOOP(uint##BITS##_t, a < b ? a : b)                                          \
            case LAND: LOOP(uint##BITS##_t, (a != 0) & (b != 0))                                   \
            case LOR: LOOP(uint##BITS##_t, (a != 0) | (b != 0))                                    \
            case LXOR: LOOP(uint##BITS##_t, (a != 0) ^ (b != 0))                                   \
            case BAND: LOOP(uint##BITS##_t, a & b)                                                 \
            case BOR: LOOP(uint##BITS##_t, a | b)                                                  \
            default: LOOP(uint##BITS##_t, a ^ b)                                                   \
        }

// Of 0.0 and -0.0, MAX and MIN keep the later.
#define FLOATS(TYPE)                                              \
    switch (op) {                                                 \
        case SUM: LOOP(TYPE, a + b)                               \
        case PROD: LOOP(TYPE, a * b)                              \
        case MAX: LOOP(TYPE, (a > b) | (a != a) ? a : b)          \
        default: LOOP(TYPE, (a < b) | (a != a) ? a : b)           \
    }

// A product is rounded as NumPy's is on a CPU that has fused multiply-add.
#define COMPLEX(TYPE, FUSED)                                                                       \
    if (op == SUM) LOOP(TYPE, a + b)                                                               \
    for (size_t at = 0; at < nbytes; at += 2 * sizeof(TYPE)) {                                     \
        TYPE a[2], b[2];                                                                           \
        memcpy(a, left + at, sizeof a), memcpy(b, right + at, sizeof b);                           \
        TYPE product[2] = {FUSED(a[0], b[0], -(a[1] * b[1])), FUSED(a[0], b[1], a[1] * b[0])};     \
        memcpy(out + at, product, sizeof product);                                                 \
    }                                                                                              \
    return;

FOR_EACH_CPU static void combine_two(int type, int op, char *out, const char *left, const char *right, size_t nbytes) {
    switch (type) {
        case BOOL:
        INTEGERS(8)
        INTEGERS(16)
        INTEGERS(32)
        INTEGERS(64)
        case F32: FLOATS(float)
        case F64: FLOATS(double)
        case C64: COMPLEX(float, fmaf)
        case C128: COMPLEX(double, fma)
    }
}

typedef union { uint32_t bits; float value; } FloatBits;
typedef uint16_t __attribute__((aligned(1), may_alias)) HalfBits;

FOR_EACH_CPU static void widen(int type, float *out, const HalfBits *halves, size_t count) {
    if (type == BF16) {
        for (size_t i = 0; i < count; i++) out[i] = (FloatBits){(uint32_t)halves[i] << 16}.value;
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t size = halves[i] & 0x7fff, normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
        FloatBits subnormal = {.value = (float)(int32_t)size * 0x1p-24f};
        out[i] = (FloatBits){(size < 0x400 ? subnormal.bits : normal) | (uint32_t)(halves[i] & 0x8000) << 16}.value;
    }
}

// Rounds to the nearest, and ties to even.
FOR_EACH_CPU static void narrow(int type, HalfBits *out, const float *values, size_t count) {
    if (type == BF16) {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = (FloatBits){.value = values[i]}.bits;
            out[i] = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (FloatBits){.value = values[i]}.bits, size = bits & 0x7fffffff;
        // Beside 0.5 the last place of a float is float16's smallest step, so the addition does the rounding.
        uint32_t subnormal = (FloatBits){.value = (FloatBits){size}.value + 0.5f}.bits - 0x3f000000;
        uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
        uint32_t half = size > 0x7f800000 ? 0x7e00 : size >= 0x477ff000 ? 0x7c00 : size < 0x38800000 ? subnormal : normal;
        out[i] = half | (bits >> 16 & 0x8000);
    }
}

// Combines the sources in order. The result may be one of them.
static void combine(int type, int op, char *out, char *const *sources, int count, size_t nbytes) {
    enum { TILE = 4096 };
    _Alignas(64) float total[TILE / 2], operand[TILE / 2];
    int is_half = type == F16 || type == BF16;
    if (count == 1) {
        if (out != sources[0]) memmove(out, sources[0], nbytes);
        return;
    }
    if (count == 2 && !is_half) {
        combine_two(type, op, out, sources[0], sources[1], nbytes);
        return;
    }
    for (size_t at = 0; at < nbytes; at += TILE) {
        size_t length = nbytes - at < TILE ? nbytes - at : TILE;
        if (is_half) {
            widen(type, total, (const HalfBits *)(sources[0] + at), length / 2);
            for (int s = 1; s < count; s++) {
                widen(type, operand, (const HalfBits *)(sources[s] + at), length / 2);
                combine_two(F32, op, (char *)total, (char *)total, (char *)operand, 2 * length);
            }
            narrow(type, (HalfBits *)(out + at), total, length / 2);
            continue;
        }
        for (int s = 1; s < count; s++) {
            char *left = s == 1 ? sources[0] + at : (char *)total;
            combine_two(type, op, s == count - 1 ? out + at : (char *)total, left, sources[s] + at, length);
        }
    }
}

// One kernel for every collective: combine the sources in order and write the result to every target.
// kernels.py defines ELEMENT (a type), OP (a struct below) and WORDS. No header is included, so
// compiling needs NVRTC alone.

typedef unsigned long long size_type;

struct __align__(2) Half { unsigned short bits; };
struct __align__(2) BFloat { unsigned short bits; };
struct Bool { unsigned char byte; };
template <class R> struct Complex { R re, im; };

// An element as it is accumulated, and back.
template <class S> __device__ S widen(S x) { return x; }
template <class S> __device__ void narrow(S x, S& out) { out = x; }
__device__ bool widen(Bool x) { return x.byte != 0; }
__device__ void narrow(bool x, Bool& out) { out.byte = x; }
__device__ float widen(Half x) {
    float out;
    asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
    return out;
}
__device__ void narrow(float x, Half& out) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
// bfloat16 is the top half of a float. Its own instructions would need compute capability 8.0.
union FloatBits { unsigned bits; float value; };
__device__ float widen(BFloat x) { return FloatBits{unsigned(x.bits) << 16}.value; }
__device__ void narrow(float x, BFloat& out) {
    FloatBits word;
    word.value = x;
    out.bits = x != x ? 0x7fc0 : (word.bits + 0x7fff + (word.bits >> 16 & 1)) >> 16;
}

template <class R> __device__ Complex<R> operator+(Complex<R> a, Complex<R> b) {
    return {a.re + b.re, a.im + b.im};
}
// Rounded as NumPy's is on a CPU that has fused multiply-add.
__device__ float fused(float a, float b, float c) { return fmaf(a, b, c); }
__device__ double fused(double a, double b, double c) { return fma(a, b, c); }
template <class R> __device__ Complex<R> operator*(Complex<R> a, Complex<R> b) {
    return {fused(a.re, b.re, -(a.im * b.im)), fused(a.re, b.im, a.im * b.re)};
}

#define DEFINE_OP(NAME, EXPRESSION) \
    struct NAME { template <class A> __device__ static A apply(A a, A b) { return A(EXPRESSION); } };

DEFINE_OP(SUM, a + b)
DEFINE_OP(PROD, a * b)
// Of 0.0 and -0.0 these keep the later, as NumPy does on x86.
DEFINE_OP(MAX, a > b || a != a ? a : b)
DEFINE_OP(MIN, a < b || a != a ? a : b)
DEFINE_OP(LAND, a && b)
DEFINE_OP(LOR, a || b)
DEFINE_OP(LXOR, !a != !b)
DEFINE_OP(BAND, a & b)
DEFINE_OP(BOR, a | b)
DEFINE_OP(BXOR, a ^ b)

// Two unsigned shorts multiply as ints, which can overflow.
template <> __device__ unsigned short PROD::apply(unsigned short a, unsigned short b) {
    return (unsigned short)(unsigned(a) * b);
}

typedef ELEMENT T;
constexpr int LANES = 16 / sizeof(T);
struct __align__(16) Vector { T lane[LANES]; };
struct Scalar { T lane[1]; };

// Each row of blocks has a work of its own: count, head, vectors, then the pointers. Elements [0, head) come
// before the first 16-byte boundary, `vectors` whole vectors follow, and the tail runs to `count`. Where the
// pointers do not share their alignment, everything is head.
struct Job {
    int sources, targets;
    size_type word[WORDS];
};

template <class Pack> __device__ void combine_at(const Job& job, const size_type* pointer, size_type element) {
    constexpr int lanes = sizeof(Pack) / sizeof(T);
    size_type offset = element * sizeof(T);
    Pack pack = *reinterpret_cast<const Pack*>(pointer[0] + offset);
    decltype(widen(T())) total[lanes];
#pragma unroll
    for (int i = 0; i < lanes; i++) total[i] = widen(pack.lane[i]);
#pragma unroll 4
    for (int s = 1; s < job.sources; s++) {
        pack = *reinterpret_cast<const Pack*>(pointer[s] + offset);
#pragma unroll
        for (int i = 0; i < lanes; i++) total[i] = OP::apply(total[i], widen(pack.lane[i]));
    }
#pragma unroll
    for (int i = 0; i < lanes; i++) narrow(total[i], pack.lane[i]);
    for (int t = 0; t < job.targets; t++) *reinterpret_cast<Pack*>(pointer[job.sources + t] + offset) = pack;
}

// A thread takes one vector or one loose element.
extern "C" __global__ void combine(const __grid_constant__ Job job) {
    const size_type* work = job.word + blockIdx.y * (3 + job.sources + job.targets);
    size_type count = work[0], head = work[1], vectors = work[2];
    size_type index = size_type(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index < vectors) {
        combine_at<Vector>(job, work + 3, head + index * LANES);
        return;
    }
    size_type element = index - vectors;
    if (element >= head) element += vectors * LANES;
    if (element < count) combine_at<Scalar>(job, work + 3, element);
}

// From elements to the type in which they are accumulated, or back. The words are the target, the source, the count,
// and whether to widen.
extern "C" __global__ void convert(const __grid_constant__ Job job) {
    typedef decltype(widen(T())) Wide;
    size_type index = size_type(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= job.word[2]) return;
    if (job.word[3])
        reinterpret_cast<Wide*>(job.word[0])[index] = widen(reinterpret_cast<const T*>(job.word[1])[index]);
    else
        narrow(reinterpret_cast<const Wide*>(job.word[1])[index], reinterpret_cast<T*>(job.word[0])[index]);
}

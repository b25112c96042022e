// Strided copies, any number in one launch. A block takes one row of the table, which is a tile of one copy.
// boxes.py writes the table, and kernels.py defines AXES.

typedef unsigned long long size_type;

// The first axis is the innermost. Strides are in bytes, and a negative one works by wrapping around.
struct Axis { size_type length, target, source; };
struct Tile { size_type target, source, first, count, word; Axis axis[AXES]; };
struct Job { const Tile* table; };
struct __align__(16) Wide { size_type half[2]; };

template <class Word> __device__ void copy_as(const Tile& tile) {
    for (size_type i = threadIdx.x; i < tile.count; i += blockDim.x) {
        size_type index = tile.first + i, target = tile.target, source = tile.source;
#pragma unroll
        for (int a = 0; a < AXES; a++) {
            size_type outer = a == AXES - 1 || index < tile.axis[a].length ? 0 : index / tile.axis[a].length;
            size_type along = index - outer * tile.axis[a].length;
            target += along * tile.axis[a].target;
            source += along * tile.axis[a].source;
            index = outer;
        }
        *reinterpret_cast<Word*>(target) = *reinterpret_cast<const Word*>(source);
    }
}

extern "C" __global__ void copy_boxes(const __grid_constant__ Job job) {
    // The table is across the bus, so it is read once.
    const Tile tile = job.table[blockIdx.x];
    if (tile.word == 16) copy_as<Wide>(tile);
    else if (tile.word == 8) copy_as<size_type>(tile);
    else if (tile.word == 4) copy_as<unsigned>(tile);
    else if (tile.word == 2) copy_as<unsigned short>(tile);
    else copy_as<unsigned char>(tile);
}

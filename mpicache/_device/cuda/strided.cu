// Copies from one regular layout to another, whose shape may differ. Each row of blocks has a copy of its own.
// kernels.py and _core/copies.pxi pack the job.

typedef unsigned long long size_type;

// The first axis is a run, counted in words. Strides are in bytes, and a negative one works by wrapping around.
struct Axis { size_type length, stride; };
struct Layout { size_type address, depth; Axis axis[AXES]; };
struct Copy { size_type count, word; Layout target, source; };
struct Job { Copy copy[ROWS]; };
struct __align__(16) Wide { size_type half[2]; };

template <class Index> __device__ size_type locate(const Layout& layout, Index index) {
    size_type address = layout.address;
    unsigned last = unsigned(layout.depth) - 1;
    for (unsigned a = 0; a < last; a++) {
        Index length = Index(layout.axis[a].length), outer = index / length;
        address += (index - outer * length) * layout.axis[a].stride;
        index = outer;
    }
    return address + index * layout.axis[last].stride;
}

template <class Word, class Index> __device__ void copy_by(const Copy& copy) {
    size_type step = size_type(gridDim.x) * blockDim.x;
    for (size_type i = size_type(blockIdx.x) * blockDim.x + threadIdx.x; i < copy.count; i += step)
        *reinterpret_cast<Word*>(locate(copy.target, Index(i))) = *reinterpret_cast<const Word*>(locate(copy.source, Index(i)));
}

// A division of 64 bits is several times slower. The host cuts each layout to the copy, so its lengths fit too.
template <class Word> __device__ void copy_as(const Copy& copy) {
    if (copy.count >> 32) copy_by<Word, size_type>(copy);
    else copy_by<Word, unsigned>(copy);
}

extern "C" __global__ void copy_strided(const __grid_constant__ Job job) {
    const Copy& copy = job.copy[blockIdx.y];
    if (copy.word == 16) copy_as<Wide>(copy);
    else if (copy.word == 8) copy_as<size_type>(copy);
    else if (copy.word == 4) copy_as<unsigned>(copy);
    else if (copy.word == 2) copy_as<unsigned short>(copy);
    else copy_as<unsigned char>(copy);
}

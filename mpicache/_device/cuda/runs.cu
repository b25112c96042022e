// Many copies in one launch: what a derived datatype selects, to or from pinned memory. A warp takes one run.

typedef unsigned long long size_type;

struct Run { size_type target, source, nbytes; };
struct Job { const Run* table; size_type count; };

template <class Word> __device__ void copy_as(const Run& run, unsigned lane) {
    for (size_type i = lane; i < run.nbytes / sizeof(Word); i += 32)
        reinterpret_cast<Word*>(run.target)[i] = reinterpret_cast<const Word*>(run.source)[i];
}

extern "C" __global__ void copy_runs(const __grid_constant__ Job job) {
    size_type thread = size_type(blockIdx.x) * blockDim.x + threadIdx.x;
    if (thread / 32 >= job.count) return;
    Run run = job.table[thread / 32];
    size_type bits = run.target | run.source | run.nbytes;
    if (bits % 8 == 0) copy_as<size_type>(run, thread % 32);
    else if (bits % 4 == 0) copy_as<unsigned>(run, thread % 32);
    else copy_as<unsigned char>(run, thread % 32);
}

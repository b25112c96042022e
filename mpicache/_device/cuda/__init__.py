"""The CUDA back end. Only `driver`, `kernels` and `libnccl` can be imported without CuPy and cuda-bindings."""

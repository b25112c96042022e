"""Compiling a kernel. CuPy's compiler is no use here: it always flushes subnormal floats to zero."""

from typing import Any

from cuda.bindings import nvrtc

# No fused multiply-add but where the source asks for it: results must be NumPy's.
_OPTIONS = (b"--std=c++17", b"--fmad=false")
_OLDEST_OF_CUDA_12 = 50


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _read(size_of: Any, read: Any, program: Any) -> bytes:
    data = bytearray(_checked(size_of(program)))
    _checked(read(program, data))
    return bytes(data)


def _check_known(capability: int) -> None:
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if capability in known:
        return
    _, major, minor = nvrtc.nvrtcVersion()
    if capability > min(known):
        advice = "Install a later NVRTC"
    elif capability >= _OLDEST_OF_CUDA_12:
        advice = "Install mpicache with its cuda12 extra in place of cuda13"
    else:
        advice = f"mpicache needs at least {_OLDEST_OF_CUDA_12 / 10}, with its cuda12 extra"
    raise RuntimeError(
        f"NVRTC {major}.{minor} cannot compile for this GPU's compute capability {capability / 10}: "
        f"the lowest that it knows is {min(known) / 10}, and the highest {max(known) / 10}. {advice}"
    )


def compile_cubin(source: str, capability: int) -> bytes:
    """Machine code for GPUs of one compute capability, such as 90. Needs no GPU."""
    _check_known(capability)
    options = [*_OPTIONS, b"--gpu-architecture=sm_%d" % capability]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"mpicache.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            messages = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise RuntimeError(f"NVRTC failed with {status.name}: {messages[:-1].decode(errors='replace')}")
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""Questions for the CUDA driver that need neither CuPy nor a context, and never create one."""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

_LIBRARY = "libcuda.so.1"
# CUpointer_attribute: MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL.
_ATTRIBUTES = (ctypes.c_int * 3)(2, 8, 9)
_MEMORY_TYPE_DEVICE = 2
_CAPTURE_MODE_RELAXED = 2
_NO_CONTEXT = (3, 100, 201)  # CUresult: NOT_INITIALIZED, NO_DEVICE, INVALID_CONTEXT.
_Mode = ctypes.c_int * 1


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """The driver's library, or None if there is none. Loading it does not start CUDA."""
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


class beside_captures:
    """A context in which this thread may use CUDA although the program is capturing other work into a graph.

    In the default mode of capture, a wait or an allocation on any thread would fail, and ruin the capture.
    """

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = _Mode(_CAPTURE_MODE_RELAXED)
        self.__exit__()

    def __exit__(self, *_: object) -> None:
        # Before CUDA has started this fails, and changes nothing.
        if exchange := _exchange_capture_mode():
            exchange(self._mode)


@functools.cache
def _exchange_capture_mode() -> Callable[[object], int] | None:
    """The driver's function, loaded so that it keeps the GIL, which another thread would take for milliseconds."""
    return ctypes.PyDLL(_LIBRARY).cuThreadExchangeStreamCaptureMode if installed() else None


def synchronize_stream(stream: int) -> None:
    """Wait for a stream of any context. The default streams are those of the current one, if there is one."""
    if driver := _driver():
        status = driver.cuStreamSynchronize(ctypes.c_void_p(stream))
        if status and status not in _NO_CONTEXT:
            raise RuntimeError(f"the stream that the array names cannot be waited for: CUDA driver error {status}")


def batch_memory_ops(stream: int, count: int, packed: bytes) -> int:
    """Returns the driver's status. With cuda-bindings, filling the operations in would be most of the cost."""
    driver = _driver()
    assert driver
    return int(driver.cuStreamBatchMemOp_v2(ctypes.c_void_p(stream), count, packed, 0))


def address_of(function: str) -> int:
    return ctypes.cast(getattr(_driver(), function), ctypes.c_void_p).value or 0


def installed() -> bool:
    return _driver() is not None


def has_context() -> bool:
    """Whether anything in this process has made a GPU's primary context, as the array libraries do before any work."""
    try:
        driver = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
        count_devices, get_device = driver.cuDeviceGetCount, driver.cuDeviceGet
        get_state = driver.cuDevicePrimaryCtxGetState
    except (OSError, AttributeError):
        return False
    count, device, flags, is_active = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    # Before cuInit this fails, and starts nothing.
    if count_devices(ctypes.byref(count)):
        return False
    for ordinal in range(count.value):
        failed = get_device(ctypes.byref(device), ordinal)
        if not (failed or get_state(device, ctypes.byref(flags), ctypes.byref(is_active))) and is_active.value:
            return True
    return False


def listed_models() -> list[str]:
    """The models of all the machine's GPUs, even those that this process cannot use. Some containers hide them."""
    try:
        texts = [path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information")]
    except OSError:
        return []
    return [model.strip() for text in texts for model in re.findall(r"^Model:(.*)", text, re.MULTILINE)]


def ordinal_of(address: int, pinned_too: bool) -> int | None:
    """The GPU whose memory holds `address`, or None for host memory."""
    if (driver := _driver()) is None:
        return None
    kind, managed, ordinal = values = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    results = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    failed = driver.cuPointerGetAttributes(3, _ATTRIBUTES, results, ctypes.c_uint64(address))
    if failed or not (kind.value == _MEMORY_TYPE_DEVICE or managed.value or (pinned_too and kind.value)):
        return None
    return max(ordinal.value, 0)


def survey() -> tuple[str, list[str]]:
    """The CUDA version that the driver supports, and a line about each GPU. Raises OSError with the reason."""
    if (driver := _driver()) is None:
        raise OSError(f"no NVIDIA driver ({_LIBRARY} was not found)")

    def check(status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(text))
            raise OSError(f"the NVIDIA driver reports: {(text.value or b'error %d' % status).decode()}")

    version, count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    check(driver.cuInit(0))
    check(driver.cuDriverGetVersion(ctypes.byref(version)))
    check(driver.cuDeviceGetCount(ctypes.byref(count)))
    gpus = []
    for ordinal in range(count.value):
        check(driver.cuDeviceGet(ctypes.byref(device), ordinal))
        check(driver.cuDeviceGetName(name, len(name), device))
        check(driver.cuDeviceTotalMem_v2(ctypes.byref(size), device))
        gpus.append(f"{name.value.decode()}, {size.value >> 20} MiB")
    return f"{version.value // 1000}.{version.value % 1000 // 10}", gpus

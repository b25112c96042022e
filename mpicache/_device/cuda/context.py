"""Calling the CUDA driver on the right GPU."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import cupy
from cuda.bindings import driver

_Method = TypeVar("_Method", bound=Callable[..., Any])


def checked(result: tuple[Any, ...]) -> Any:
    """The last value of a cuda-bindings call's result. Raises RuntimeError if the call failed."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@functools.cache
def context_of(ordinal: int) -> int:
    """A GPU's primary context, which CuPy and the other array libraries use too."""
    checked(driver.cuInit(0))
    return int(checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(ordinal)))))


def on_its_gpu(method: _Method) -> _Method:
    """Run a method on the GPU that its object's `ordinal` names, and leave the thread's current one as it was."""
    current = cupy.cuda.driver.ctxGetCurrent

    @functools.wraps(method)
    def scoped(self: Any, *arguments: Any) -> Any:
        context = context_of(self.ordinal)
        if current() == context:
            return method(self, *arguments)
        # Switching back with cudaSetDevice would create a context on a GPU that this rank may never use.
        checked(driver.cuCtxPushCurrent(driver.CUcontext(context)))
        try:
            return method(self, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    return cast(_Method, scoped)

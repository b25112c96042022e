"""Asking the array libraries that the program has imported whether they have used a GPU."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

_QUESTIONS: dict[str, Callable[[Any], object]] = {
    "cupy": lambda cupy: cupy.get_default_memory_pool().total_bytes(),
    "torch": lambda torch: torch.cuda.is_initialized(),
    # No public function of JAX's tells this without starting it.
    "jax._src.xla_bridge": lambda bridge: (
        bridge.backends_are_initialized() and any(each.platform == "gpu" for each in bridge.local_devices())
    ),
    "numba.cuda.cudadrv.driver": lambda module: module.driver.is_initialized,
}


def any_used_gpu() -> bool:
    """Ask only once CUDA has started, as CuPy would start it."""
    for name, question in _QUESTIONS.items():
        # A library may be half imported, or of a release that cannot answer. Statistics must not fail the job.
        with contextlib.suppress(Exception):
            if (module := sys.modules.get(name)) and question(module):
                return True
    return False

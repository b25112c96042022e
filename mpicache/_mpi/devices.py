"""Giving each rank a GPU."""

import sys
from typing import Any

from .. import _device
from .._control import topology
from .._runtime.log import WARNING, log
from .classes import PREDEFINED


def select_device() -> int | None:
    """Make one GPU this thread's current one, and return its number; or None where there is no GPU.

    The ranks of a machine take the GPUs that they can see in turn. Collective over COMM_WORLD. CuPy, PyTorch and Numba
    follow it, and so does a JAX that has started. For one that has not, a warning says what to set.
    """
    machine = topology.same_machine(PREDEFINED["COMM_WORLD"])
    position = machine.rank
    machine.Free()
    if not _device.has_gpu():
        return None
    frontend = _device.frontend()
    frontend.select(ordinal := position % frontend.count())
    if jax := sys.modules.get("jax"):
        _point_jax(jax, ordinal)
    elif ordinal:
        sys.meta_path.insert(0, _JaxWarning(ordinal))
    return ordinal


def _point_jax(jax: Any, ordinal: int) -> None:
    """JAX ignores the current GPU, and takes the first that it sees.

    Starting it here would make a later jax.distributed.initialize() raise, and hiding its other GPUs would do the same
    to jax.devices()[ordinal]. So only a JAX that has started can be served.
    """
    if jax.config.jax_default_device is not None or jax.config.jax_platforms == "cpu":
        return
    # No public function tells this without starting it.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if not (started and started()):
        visible = jax.config.read("jax_cuda_visible_devices")
        if str(ordinal) != ("0" if visible == "all" else visible):
            _warn_of_jax(ordinal)
    elif gpus := {device.local_hardware_id: device for device in jax.local_devices() if device.platform == "gpu"}:
        if ordinal not in gpus:
            _warn_of_jax(ordinal)
        elif len(gpus) > 1:
            jax.config.update("jax_default_device", gpus[ordinal])


def _warn_of_jax(ordinal: int) -> None:
    log(
        WARNING,
        f"JAX will not follow select_device() to GPU {ordinal} by itself. Before JAX's first array, call "
        f'jax.config.update("jax_cuda_visible_devices", "{ordinal}") with the number that select_device() returns. '
        "Or call jax.devices() before select_device()",
    )


class _JaxWarning:
    """An import finder that finds nothing. It warns once, if JAX is imported after `select_device`."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal, self._warned = ordinal, False

    def find_spec(self, name: str, *_: object) -> None:
        # Programs look for "jax" without importing it. Only an import comes to its submodules.
        if name.startswith("jax.") and not self._warned:
            self._warned = True
            _warn_of_jax(self._ordinal)

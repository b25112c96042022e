"""What a tuning depends on, in words that a parameter file keeps. Nothing here starts CUDA."""

from collections import Counter

from mpi4py import MPI

from .. import _device, _params
from .._device.cuda import driver
from .topology import Topology


def in_words(topology: Topology) -> str:
    return f"{topology}; {_gpus()}; {MPI.get_vendor()[0]}"


def complaint(resolved: _params.Resolved, topology: Topology) -> str | None:
    tuned_for = resolved.settings.tuned_for
    if tuned_for.lower() == "any" or tuned_for == (found := in_words(topology)):
        return None
    return (
        f"the parameters were tuned for {tuned_for!r} ({resolved.sources['mpicache_tuned_for']}), but this job has "
        f"{found!r}. They still apply: run mpicache tune on this layout, or set mpicache_tuned_for to any."
    )


def _gpus() -> str:
    if not _device.gpus_possible():
        return "no GPU"
    models = Counter(driver.listed_models())
    return " and ".join(f"{count} {model}" for model, count in sorted(models.items())) or "GPUs"

"""Importing this registers the ``"mpicache"`` back end of torch.distributed. MPI starts with the first group."""

# First by itself: under `mpicache run --torch` this import goes on to import ours, which must not be half done.
import torch as _torch  # noqa: F401

from ._backend import register as _register

_register()

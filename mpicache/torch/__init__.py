"""Importing this registers the ``"mpicache"`` back end of torch.distributed. MPI starts with the first group."""

from ._backend import register as _register

_register()

"""Any mpi4py buffer spec and any array library, turned into one small description."""

from .arrays import on_device
from .blocks import describe_v, describe_w
from .buffer import Blocks, Buffer, Part
from .elements import TypeInfo
from .specs import describe, likely_size

__all__ = ["Blocks", "Buffer", "Part", "TypeInfo", "describe", "describe_v", "describe_w", "likely_size", "on_device"]

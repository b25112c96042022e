"""Letting a script name one GPU for each rank, on a machine that has fewer."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PARSERS = ("torch._utils", "torch.cuda._utils", "torch.accelerator._utils")
_TAKE_DEVICE_SECOND = (torch.Tensor.to, torch.Tensor.cuda)


def fold_onto(count: int) -> None:
    """From now on, GPU n stands for GPU n modulo `count`."""
    # torch.cuda, torch.accelerator, torch.load and DDP read numbers with a function that each module has imported.
    parsers = {id(parser := sys.modules[name]._get_device_index): _folding(parser, count) for name in _PARSERS}
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and (ours := parsers.get(id(vars(module).get("_get_device_index")))):
            vars(module)["_get_device_index"] = ours
    _FoldDevices(count).__enter__()


def _folding(parser: Callable[..., int], count: int) -> Callable[..., int]:
    @functools.wraps(parser)
    def device_index(*arguments: Any, **keywords: Any) -> int:
        index = parser(*arguments, **keywords)
        return index % count if index >= count else index

    return device_index


class _FoldDevices(TorchFunctionMode):  # type: ignore[misc]
    """Folds the device that `torch.device` makes, and any that a function on tensors is given."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.device:
            return self._folded(function(*arguments, **(keywords or {})))
        if function in _TAKE_DEVICE_SECOND and len(arguments) > 1:
            arguments = (arguments[0], self._folded(arguments[1]), *arguments[2:])
        if not keywords:
            return function(*arguments)
        if "device" in keywords:
            keywords = {**keywords, "device": self._folded(keywords["device"])}
        return function(*arguments, **keywords)

    def _folded(self, value: Any) -> Any:
        """`value`, unless it names a GPU that is not there."""
        if type(value) is int:
            return value % self._count if value >= self._count else value
        device = torch.device(value) if isinstance(value, str) else value
        if isinstance(device, torch.device) and device.type == "cuda" and (device.index or 0) >= self._count:
            return torch.device("cuda", device.index % self._count)
        return value

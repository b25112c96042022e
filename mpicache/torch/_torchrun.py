"""What `mpicache run --torch` changes in PyTorch, so that a script for torchrun and NCCL gets our back end."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d

from .._runtime.log import INFO, log
from . import _backend, _shared_gpus

_REPLACED = {"nccl", "gloo", "undefined", _backend.NAME}


def take_over() -> None:
    _backend.register()
    # The variables name an address, as scripts expect, but nothing has to listen there.
    importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers["env"] = _backend.rendezvous
    # Every way of making a group comes through here, however the script has imported it.
    distributed_c10d._new_process_group_helper = _with_our_backend(distributed_c10d._new_process_group_helper)
    if 0 < (gpus := torch.cuda.device_count()) < int(os.environ["LOCAL_WORLD_SIZE"]):
        log(INFO, f"there are more ranks than GPUs, so cuda:N stands for GPU N modulo {gpus}")
        _shared_gpus.fold_onto(gpus)


def _with_our_backend(theirs: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def new_process_group(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        asked = call.arguments["backend"]
        if {part.rpartition(":")[2] for part in asked.split(",")} <= _REPLACED:
            log(INFO, f"process group {call.arguments['group_name']} gets the mpicache back end, for {asked}")
            call.arguments["backend"] = _backend.NAME
        group, store = theirs(*call.args, **call.kwargs)
        # Scripts choose their device by get_backend, so that gives the name that they asked for.
        if store is not None:
            distributed_c10d._world.pg_map[group] = asked, store
        return group, store

    return new_process_group

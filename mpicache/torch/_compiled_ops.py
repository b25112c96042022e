"""An operator of torch.compile's code that would miss our groups. Until PyTorch 2.14 it calls a method in C++ that a
group written in Python cannot replace."""

import functools
from typing import Any

import torch

_NAME = "all_gather_into_tensor_out"
_c10d = torch._C._distributed_c10d


@functools.cache
def serve(group_type: type) -> Any:
    """Give the operator kernels that know `group_type`. They last as long as the result, which the cache keeps."""
    if torch.__version__ >= "2.14":
        return None
    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in "CPU", "CUDA":
        theirs = torch.library.get_kernel(f"_c10d_functional::{_NAME}", key)
        library.impl(_NAME, functools.partial(_all_gather, group_type, theirs), key, with_keyset=True)
    return library


def _all_gather(group_type: Any, theirs: Any, keys: Any, input: Any, size: int, name: Any, *, out: Any) -> Any:
    group: Any = _c10d._resolve_process_group(name) if isinstance(name, str) else name
    if not isinstance(group, group_type):
        return theirs.call_boxed(keys, input, size, name, out=out)
    _c10d._register_work(out, group.all_gather_single(out, input))
    return out

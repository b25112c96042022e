"""Proof that a GPU's kernels can use another GPU's memory.

On a PCIe machine with ACS or an IOMMU every call of the driver can succeed, and the data be lost. So before a pair of
GPUs is trusted, the kernel that `direct` uses reads and writes a pattern across it.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._calls.call import Call
from .._calls.peers import Peers
from .._control.plane import Attempt, ControlPlane
from .._device import Device
from .._device.base import ReduceCopy
from .._runtime.log import WARNING, log
from .base import Unavailable, Unsuited
from .context import Context

_SLOT = 64 << 10
_REMEDY = "Its ACS or IOMMU settings are the usual cause. With NCCL_P2P_DISABLE=1, NCCL can still be used."

_sound: dict[tuple[bytes, bytes], bool] = {}
"""By this process's GPU and another: whether all that arrived from the other was right."""


class _Finding(NamedTuple):
    """Why some GPUs may not exchange data directly: the first reason of each kind that any rank has."""

    corrupt: str | None = None
    disabled: str | None = None
    unproven: str | None = None


_findings: "weakref.WeakKeyDictionary[ControlPlane, dict[Hashable, _Finding]]" = weakref.WeakKeyDictionary()
"""For each communicator, by the layout of its GPUs."""


def several_nodes(context: Context) -> str | None:
    return None if context.one_node else "the ranks are on several nodes"


def absent(peers: Peers) -> str | None:
    """The first pair of ranks between whose GPUs the driver reports no peer access, in words."""
    for rank, peer in enumerate(peers) if peers.on_gpus else ():
        for other, theirs in enumerate(peers) if peer.unreachable else ():
            if theirs.gpu in peer.unreachable:
                return f"the GPU of rank {rank} has no peer access to that of rank {other}"
    return None


def require_for(context: Context, call: Call, peers: Peers, maps: bool = True) -> None:
    """Collective. `require`, for the GPUs of a call."""
    if peers.on_gpus and not context.one_node:
        # There the descriptions do not name the GPUs, and NCCL keeps to those of its first call.
        require(context, None if call.device.is_host else call.device, None, maps)
    elif peers.on_gpus and len(peers.executors) > 1:
        layout = tuple(peer.longest and peer.gpu for peer in peers)
        require(context, call.device if layout[context.control.rank] else None, layout, maps)


def require(context: Context, device: Device | None, layout: Hashable, maps: bool = True) -> None:
    """Collective. Raises Unavailable, on all ranks, unless the GPUs on each machine may exchange data directly.

    `device` is this rank's GPU, if it takes part. `layout` is equal on all ranks, and the same only for the same GPUs.
    Without `maps` the caller is NCCL, which finds other ways by itself where peer access is absent or turned off.
    """
    known = _findings.setdefault(context.control, {})
    found = known.get(layout)
    if found is None or (found.unproven and maps):
        found = known[layout] = _examine(context, device)
    if found.disabled:
        if maps:
            raise Unsuited(found.disabled)
    elif found.corrupt:
        raise Unsuited(found.corrupt)
    elif found.unproven and maps:
        raise Unavailable(found.unproven)


def proven_layouts(control: ControlPlane) -> list[Any]:
    """The layouts that have passed `require_for` on one node: for each rank its GPU's UUID, or 0 if it had no data."""
    return [layout for layout, found in _findings.get(control, {}).copy().items() if layout and not any(found)]


def disabled() -> str | None:
    """Why peer access is turned off. NCCL's variables do it, as users of such machines have set those already."""
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return "NCCL_P2P_DISABLE turns peer access off"
    local_only = os.environ.get("NCCL_P2P_LEVEL", "").upper() in ("LOC", "0")
    return "NCCL_P2P_LEVEL turns peer access off" if local_only else None


def _examine(context: Context, device: Device | None) -> _Finding:
    control, ranks = context.control, context.topology.neighbours
    if turned_off := control.first_error(disabled()):
        return _Finding(disabled=str(turned_off))
    mine = b"" if device is None else device.uuid + b"%d" % os.getpid() * context.settings.own_gpu
    names = zip(ranks, control.allgather_among(ranks, mine), strict=True)
    peers = {rank: name for rank, name in names if mine and name and name != mine}
    unproven, is_new = None, control.any(any((mine, name) not in _sound for name in peers.values()))
    if is_new:
        results, unproven = _Trial(context, device, list(peers)).run()
        for rank, sound in results.items():
            _sound[mine, peers[rank]] = _sound.get((mine, peers[rank]), True) and sound
    liar = next((rank for rank, name in peers.items() if not _sound.get((mine, name), True)), None)
    corrupt = control.first_error(
        None if liar is None else f"peer access between its GPU and that of rank {liar} corrupts data"
    )
    if corrupt and is_new and control.rank == 0:
        log(WARNING, f"GPUs will exchange data through the host, as a test failed on {corrupt}. {_REMEDY}")
    return _Finding(str(corrupt) if corrupt else None, None, unproven)


def _pattern(rank: int) -> NDArray[np.uint32]:
    """A rank's test data. No word is 0, and no two are equal in one pattern or at one place in two."""
    return (np.arange(_SLOT // 4, dtype=np.uint32) + np.uint32(1 + rank)) * np.uint32(0x9E3779B1)


@functools.cache
def pattern_on(device: Device) -> tuple[int, int]:
    """The address and size of a pattern that stays on a GPU. With it a receiver tests the link by itself."""
    address, words = device.memory.allocate(_SLOT), _pattern(0)
    device.stream.copy(address, words.ctypes.data, _SLOT)
    device.stream.synchronize()
    return address, _SLOT


def reads_pattern(context: Context, device: Device, mapped: int) -> bool:
    """Whether a kernel reads another process's `pattern_on` rightly."""
    cache, words = context.pools.of(device.memory), np.zeros(_SLOT // 4, np.uint32)
    block = cache.allocate(_SLOT)
    try:
        device.stream.copy(block, words.ctypes.data, _SLOT)
        device.prepare([ReduceCopy([mapped], [block], _SLOT)], None)()
        device.stream.copy(words.ctypes.data, block, _SLOT)
    finally:
        device.stream.synchronize()
        cache.free(block)
    return bool((words == _pattern(0)).all())


class _Trial:
    """One test of the links between a machine's GPUs. A rank's block has its pattern, and two slots for each rank.
    It reads a peer's pattern into the first, and the peer writes it into the second."""

    def __init__(self, context: Context, device: Device | None, peers: list[int]) -> None:
        self._context, self._control, self._peers = context, context.control, peers
        self._device = device if peers else None
        self._ranks = context.topology.neighbours
        self._image = np.zeros((1 + 2 * len(self._ranks), _SLOT // 4), np.uint32)
        self._block = 0

    def run(self) -> tuple[dict[int, bool], str | None]:
        """Collective. The result for each peer, or else why there are none."""
        device, control, where = self._device, self._control, None
        with Attempt() as attempt:
            where = device and self._fill(device)
        try:
            blocks = dict(zip(self._ranks, control.allgather_among(self._ranks, where), strict=True))
            if not (problem := control.first_error(attempt.error)):
                with attempt:
                    for peer in self._peers:
                        self._cross(peer, *blocks[peer])  # type: ignore[misc]
                # After this no peer has the block mapped.
                problem = control.first_error(attempt.error)
            if device and not problem:
                with attempt:
                    device.stream.copy(self._image.ctypes.data, self._block, self._image.nbytes)
                    device.stream.synchronize()
        finally:
            if device and self._block and not control.monitor.failure:
                self._context.pools.of(device.memory).free(self._block, device.stream if attempt.error else None)
        if problem := problem or control.first_error(attempt.error):
            return {}, f"peer access cannot be tested on {problem}"
        slots = {peer: self._image[self._slot(peer) : self._slot(peer) + 2] for peer in self._peers}
        return {peer: bool((slots[peer] == _pattern(peer)).all()) for peer in self._peers}, None

    def _slot(self, rank: int) -> int:
        return 1 + 2 * self._ranks.index(rank)

    def _fill(self, device: Device) -> tuple[bytes, int]:
        """Returns the handle of the block's allocation, and its offset in that."""
        self._image[0] = _pattern(self._control.rank)
        self._block = self._context.pools.of(device.memory).allocate(self._image.nbytes)
        device.stream.copy(self._block, self._image.ctypes.data, self._image.nbytes)
        device.stream.synchronize()
        allocation = device.export(self._block)
        return allocation.handle, self._block - allocation.base

    def _cross(self, peer: int, handle: bytes, offset: int) -> None:
        device, ours = self._device, self._block
        assert device
        with contextlib.ExitStack() as stack:
            stack.callback(device.close, base := device.open(handle))
            stack.callback(device.stream.synchronize)
            read = ReduceCopy([base + offset], [ours + self._slot(peer) * _SLOT], _SLOT)
            write = ReduceCopy([ours], [base + offset + (self._slot(self._control.rank) + 1) * _SLOT], _SLOT)
            device.prepare([read, write], None)()

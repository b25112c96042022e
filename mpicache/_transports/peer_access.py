"""Proof that a GPU's kernels can use another GPU's memory.

On a PCIe machine with ACS or an IOMMU every call of the driver can succeed, and the data be lost. So before a pair of
GPUs is trusted, the kernel that `direct` uses reads and writes a pattern across it.
"""

import contextlib
import os
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._control.plane import Attempt
from .._device import Device
from .._device.base import ReduceCopy
from .._runtime.log import WARNING, log
from .context import Context, Unavailable, Unsuited

_SLOT = 64 << 10
_REMEDY = "Its ACS or IOMMU settings are the usual cause. With NCCL_P2P_DISABLE=1, NCCL can still be used."

_sound: dict[tuple[bytes, bytes], bool] = {}
"""By this process's GPU and another: whether all that arrived from the other was right."""


class _Finding(NamedTuple):
    """The first reason of each kind that any rank has."""

    corrupt: str | None = None
    disabled: str | None = None
    unproven: str | None = None


def require(context: Context, device: Device | None, layout: Hashable, maps: bool = True) -> None:
    """Collective. Raises Unavailable, on all ranks, unless the GPUs on each machine may exchange data directly.

    `device` is this rank's GPU, if it takes part. `layout` is equal on all ranks, and the same only for the same GPUs.
    Without `maps` the caller is NCCL, which finds other ways by itself where peer access is absent or turned off.
    """
    found: _Finding | None = context.links.peer_access.get(layout)
    if found is None or (found.unproven and maps):
        found = context.links.peer_access[layout] = _examine(context, device)
    if found.disabled:
        if maps:
            raise Unsuited(found.disabled)
    elif found.corrupt:
        raise Unsuited(found.corrupt)
    elif found.unproven and maps:
        raise Unavailable(found.unproven)


def _disabled() -> str | None:
    """By NCCL's variables, which users of such machines have set already."""
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return "NCCL_P2P_DISABLE turns peer access off"
    local_only = os.environ.get("NCCL_P2P_LEVEL", "").upper() in ("LOC", "0")
    return "NCCL_P2P_LEVEL turns peer access off" if local_only else None


def _examine(context: Context, device: Device | None) -> _Finding:
    team, ranks = context.team, context.topology.neighbours
    if disabled := team.agree(_disabled()):
        return _Finding(disabled=disabled)
    mine = b"" if device is None else device.uuid + b"%d" % os.getpid() * context.settings.own_gpu
    names = zip(ranks, team.share_among(ranks, mine), strict=True)
    peers = {rank: name for rank, name in names if mine and name and name != mine}
    unproven, is_new = None, team.agree(None if all((mine, name) in _sound for name in peers.values()) else "")
    if is_new:
        results, unproven = _Trial(context, device, list(peers)).run()
        for rank, sound in results.items():
            _sound[mine, peers[rank]] = _sound.get((mine, peers[rank]), True) and sound
    liar = next((rank for rank, name in peers.items() if not _sound.get((mine, name), True)), None)
    corrupt = team.agree(None if liar is None else f"peer access between its GPU and that of rank {liar} corrupts data")
    if corrupt and is_new and team.rank == 0:
        log(WARNING, f"GPUs will exchange data through the host, as a test failed on {corrupt}. {_REMEDY}")
    return _Finding(corrupt, None, unproven)


def _pattern(rank: int) -> NDArray[np.uint32]:
    """No word is 0, and no two are equal in one pattern or at one place in two."""
    return (np.arange(_SLOT // 4, dtype=np.uint32) + np.uint32(1 + rank)) * np.uint32(0x9E3779B1)


class _Trial:
    """A rank's block has its pattern, and two slots for each rank of the machine. It reads a peer's pattern into the
    first, and the peer writes it into the second."""

    def __init__(self, context: Context, device: Device | None, peers: list[int]) -> None:
        self._context, self._team, self._peers = context, context.team, peers
        self._device = device if peers else None
        self._ranks = context.topology.neighbours
        self._image = np.zeros((1 + 2 * len(self._ranks), _SLOT // 4), np.uint32)
        self._block = 0

    def run(self) -> tuple[dict[int, bool], str | None]:
        """Collective. The result for each peer, or else why there are none."""
        device, team, where = self._device, self._team, None
        with Attempt() as attempt:
            where = device and self._fill(device)
        try:
            blocks = dict(zip(self._ranks, team.share_among(self._ranks, where), strict=True))
            if not (problem := team.agree(attempt.problem)):
                with attempt:
                    for peer in self._peers:
                        self._cross(peer, *blocks[peer])  # type: ignore[misc]
                # After this no peer has the block mapped.
                problem = team.agree(attempt.problem)
            if device and not problem:
                with attempt:
                    device.stream.copy(self._image.ctypes.data, self._block, self._image.nbytes)
                    device.stream.synchronize()
        finally:
            if device and self._block and not team.monitor.failure:
                self._context.pools.of(device.memory).free(self._block, device.stream if attempt.error else None)
        if problem := problem or team.agree(attempt.problem):
            return {}, f"peer access cannot be tested on {problem}"
        slots = {peer: self._image[self._slot(peer) : self._slot(peer) + 2] for peer in self._peers}
        return {peer: bool((slots[peer] == _pattern(peer)).all()) for peer in self._peers}, None

    def _slot(self, rank: int) -> int:
        return 1 + 2 * self._ranks.index(rank)

    def _fill(self, device: Device) -> tuple[bytes, int]:
        """Returns the handle of the block's allocation, and its offset in that."""
        self._image[0] = _pattern(self._team.rank)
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
            write = ReduceCopy([ours], [base + offset + (self._slot(self._team.rank) + 1) * _SLOT], _SLOT)
            device.prepare([read, write], None)()

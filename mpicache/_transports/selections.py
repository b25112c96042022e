"""The bytes that a device buffer's datatypes select, and the copies between them and a bounce buffer."""

from typing import Protocol

import numpy as np

from .._calls import Buffer, Part, runs
from .._calls.strided import layouts
from .._device.boxes import positions
from .._device.host import view
from .._device.strides import Layout, StridedCopy

# A copy costs some microseconds to queue. A kernel does any number, but needs this process's turn on a shared GPU.
FEW_COPIES = 16
_LONG_RUN = 256 << 10
_WARPS_SHARE = 8 << 10
_WORD = np.dtype(np.int64)


class Selection(Protocol):
    """A buffer's bytes, each with its place in a host copy."""

    table_size: int
    """The pinned memory that `copy` needs for its kernel, in bytes."""

    @property
    def lowest(self) -> int:
        """The offset of the lowest of them in the buffer."""

    def copy(self, buffer: Buffer, host: int, table: int, nbytes: int, upload: bool) -> None:
        """Queue the copy of the first `nbytes`. `table` is 0 if `host` is not pinned, and so of no use to a kernel."""

    def cut(self, start: int, stop: int) -> "Selection":
        """For a packed host copy of these of its bytes. It may select more behind them."""


def of(buffer: Buffer, keep_layout: bool) -> Selection:
    """For a buffer that is not empty. The host copy is packed, unless `keep_layout`."""
    whole = [Part(0, buffer.count * buffer.blocks, buffer.element)] if type(buffer) is Buffer else buffer.parts()
    parts = [part for part in whole if part.nbytes]
    regular = [layout for part in parts if (layout := part.layout)]
    if len(regular) == len(parts):
        regular = layouts.merged(regular)
        # A launch takes few layouts, but any number of runs.
        if len(regular) <= FEW_COPIES or any(layout.axes for layout in regular):
            return _ByLayouts(regular, keep_layout)
    pieces = [runs.repeated(part.element.runs, part.length, part.element.extent) for part in parts]
    placed = [np.add(piece, (part.offset, 0)) for piece, part in zip(pieces, parts, strict=True)]
    return _ByRuns(runs.joined(placed), keep_layout)


def _suits_kernel(run_count: int, nbytes: int) -> bool:
    return run_count > FEW_COPIES + nbytes // _LONG_RUN


class _ByLayouts:
    """The bytes of regular types, in memory that does not grow with their number of runs."""

    table_size = 0

    def __init__(self, on_device: list[Layout], keep_layout: bool) -> None:
        self._pairs, nbytes, run_count = [], 0, 0
        for layout in on_device:
            size = layout.nbytes
            self._pairs.append((layout, layout if keep_layout else Layout(nbytes, size), size))
            nbytes, run_count = nbytes + size, run_count + size // layout.run
        self._by_kernel = _suits_kernel(run_count, nbytes)

    @property
    def lowest(self) -> int:
        return min(layout.extent()[0] for layout, _, _ in self._pairs)

    def cut(self, start: int, stop: int) -> Selection:
        rest = []
        for on_device, on_host, size in self._pairs:
            if start - size < on_host.address < stop:
                rest += layouts.tail(on_device, max(0, start - on_host.address))
        return _ByLayouts(rest, keep_layout=False)

    def copy(self, buffer: Buffer, host: int, table: int, nbytes: int, upload: bool) -> None:
        stream, copies = buffer.device.stream, []
        for on_device, on_host, size in self._pairs:
            if nbytes > 0:
                ends = on_device.moved(buffer.address), on_host.moved(host)
                copies.append(StridedCopy(ends[not upload], ends[upload], min(size, nbytes)))
                nbytes -= size
        if self._by_kernel and table:
            stream.copy_strided(copies)
            return
        queue = stream.upload if upload else stream.copy
        for target, source, size in copies:
            # An end with longer runs is the packed one.
            run = min(target.run, source.run)
            targets, sources = (
                layouts.starts(end) if end.run == run else range(end.address, end.address + size, run)
                for end in (target, source)
            )
            for left, to, origin in zip(range(size, 0, -run), targets, sources, strict=False):
                queue(to, origin, min(run, left))


class _ByRuns:
    """The bytes of any types, as rows of device offset, host offset and length."""

    def __init__(self, selected: runs.Runs, keep_layout: bool) -> None:
        starts, lengths = selected.T
        by_kernel = _suits_kernel(len(starts), int(lengths.sum()))
        if by_kernel and lengths.max() > _WARPS_SHARE:
            shares = -(-lengths // _WARPS_SHARE)
            skipped = positions(shares) * _WARPS_SHARE
            starts = np.repeat(starts, shares) + skipped
            lengths = np.minimum(np.repeat(lengths, shares) - skipped, _WARPS_SHARE)
        self._rows = np.stack([starts, starts if keep_layout else np.cumsum(lengths) - lengths, lengths], axis=1)
        self.lowest, self.table_size = int(starts.min()), self._rows.nbytes * by_kernel

    def cut(self, start: int, stop: int) -> Selection:
        first, end = np.searchsorted(self._rows[:, 1], [start + 1, stop])
        on_device, on_host, lengths = self._rows[first - 1 : end].T
        skipped = np.maximum(start - on_host, 0)
        kept = np.minimum(lengths, stop - on_host) - skipped
        return _ByRuns(np.stack([on_device + skipped, kept], axis=1), keep_layout=False)

    def copy(self, buffer: Buffer, host: int, table: int, nbytes: int, upload: bool) -> None:
        stream, rows = buffer.device.stream, self._rows + np.array([buffer.address, host, 0])
        if nbytes < buffer.nbytes:
            lengths = self._rows[:, 2]
            rows[:, 2] = np.minimum(lengths, nbytes - np.cumsum(lengths) + lengths)
            rows = rows[rows[:, 2] > 0]
        if not upload:
            rows = rows[:, [1, 0, 2]]
        if self.table_size and table:
            view(table, rows.nbytes, _WORD).reshape(rows.shape)[:] = rows
            stream.copy_runs(table, len(rows))
        else:
            for row in rows.tolist():
                (stream.upload if upload else stream.copy)(*row)

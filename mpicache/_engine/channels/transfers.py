"""From described buffers to the transfers of an exchange, for the calls that the compiled module does not read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ... import _device
from ..._calls import elements
from ..._calls.arrays import is_instance
from ..._calls.buffer import Buffer, Part
from ..._calls.kinds import NONBLOCKING, Form
from ..._device import HOST, Device
from ..._device.strides import Layout, StridedCopy
from ..._memory import leases
from ..._transports.context import Local
from ..task import Task

_MOST_ITEMS = (1 << 31) - 1


class Transfer(NamedTuple):
    """One end of a message: a part of a buffer, and the rank at the other end."""

    mode: int
    peer: int
    tag: int
    buffer: Buffer
    part: Part


def layout_of(buffer: Buffer, part: Part) -> Layout | None:
    """Where a part's bytes are, if the kernel can take that."""
    return part.layout and part.layout.moved(buffer.address)


def is_regular(buffer: Buffer) -> bool:
    """Whether a channel takes it as it is."""
    return buffer.device.is_host or all(layout_of(buffer, part) for part in buffer.parts() if part.nbytes)


def may_be_donated(form: Form, arrays: Iterable[object]) -> bool:
    """Whether a request reads an array whose memory JAX may reuse, although the array is kept alive."""
    return form is NONBLOCKING and any(is_instance(array, "jax", "Array") for array in arrays)


def exchange_of(channel: Any, counted: Any, transfers: Sequence[Transfer], keep: object) -> Any:
    """The exchange for some transfers of regular buffers. `keep` owns those."""
    exchange, types = channel.exchange(counted, len(transfers)), []
    for mode, peer, tag, buffer, part in transfers:
        (offset, count, element), nbytes = part, part.nbytes
        device: Device = HOST
        layout = Layout(buffer.address + offset, nbytes)
        if nbytes and not buffer.device.is_host:
            device, layout = buffer.device, layout_of(buffer, part) or layout
        if device is not HOST or not nbytes:
            small = nbytes <= _MOST_ITEMS
            count, element = (nbytes, elements.of_datatype(MPI.BYTE)) if small else (count, element.packed)
        if count > _MOST_ITEMS:
            count, element = 1, elements.owning(element.datatype.Create_contiguous(count).Commit())
        types.append(element)
        exchange.add(mode, peer, tag, device, layout, nbytes, count, element.datatype)
    exchange.keep = keep, types
    return exchange


class Snapshot:
    """A packed copy of some layouts in device scratch, so that the array may change while they are sent.

    The scratch goes with the last reference.
    """

    def __init__(self, local: Local, device: Device, layouts: Sequence[Layout]) -> None:
        """The producers must have finished."""
        self._device, self.nbytes = device, sum(layout.nbytes for layout in layouts)
        # To the ranks that map it, it is an array of the program's, which may be freed at any time.
        lease = leases.block(local.pools.of(device.memory), self.nbytes, None)
        self._memory = _device.frontend().pointer(device, lease, self.nbytes)
        self._block = at = lease[0]
        copies = []
        for layout in layouts:
            copies.append(StridedCopy(Layout(at, layout.nbytes), layout, layout.nbytes))
            at += layout.nbytes
        try:
            device.stream.copy_strided(copies)
        finally:
            device.stream.synchronize()

    @classmethod
    def of(cls, local: Local, buffer: Buffer) -> "Snapshot":
        return cls(
            local, buffer.device, [each for part in buffer.parts() if part.nbytes and (each := layout_of(buffer, part))]
        )

    def in_place_of(self, buffer: Buffer) -> Buffer:
        packed = buffer.packed_at(self._block)
        packed.device = self._device
        return packed

    def as_bytes(self) -> Buffer:
        return Buffer(self._block, self.nbytes, self.nbytes, elements.of_datatype(MPI.BYTE), self._device)


class Followed(Task):
    """An exchange that has a request of Python's, as something must follow it. `after` gets its error, or None."""

    def __init__(self, exchange: Any, after: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._exchange, self._after = exchange, after
        exchange.follower = self
        exchange.start(None)

    def test(self) -> bool:
        return bool(self._exchange.test()) and self.done

    def wait(self) -> None:
        # Another thread may be the one that ends it.
        while not self.done:
            self._exchange.wait()

    def end(self, error: BaseException | None) -> None:
        self.error = error
        try:
            self._after(error)
        except BaseException as failure:
            self.error = failure
        self._finish()

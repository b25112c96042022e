"""One rank's side of a fused call, which takes a whole list of arrays."""

import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from .._device import Device
from . import arrays as array_kinds
from . import elements, views
from .adapters import Wrapper
from .arguments import checked_op, checked_root
from .call import op_name
from .on_stream import OnStream
from .views import Sketch, View

Groups = tuple[tuple[int, ...], ...]

_serials = itertools.count(1)


class _Arrays(NamedTuple):
    """A list or a dict of arrays, as far as it is quick to read."""

    argument: str
    keys: tuple[Any, ...] | None
    sketches: tuple[Sketch, ...]


class Arguments(NamedTuple):
    """The arguments of a fused call, as far as they are quick to read. Reading hundreds of arrays in full would take
    longer than moving them, so this is the key under which their ListCall is cached."""

    label: str
    rank: int
    level: int
    op: str | None = None
    root: int | None = None
    groups: Groups | None = None
    axes: Any = None
    sends: _Arrays | None = None
    recvs: _Arrays | None = None


class Listing(NamedTuple):
    """A list of arrays, or a dict of them in an order that all ranks share."""

    argument: str
    views: dict[str, View]
    """By subscript, such as [0] or ['bias']."""

    def twins(self) -> dict[str, str]:
        """The arrays that are the same as an earlier one, such as tied weights."""
        first: dict[object, str] = {}
        pairs = ((name, first.setdefault(view.items, name)) for name, view in self.views.items() if view.nbytes)
        return {name: original for name, original in pairs if name != original}


class ListCall:
    """The description of a fused call. It stands for any on the same addresses, layouts and allocations."""

    fingerprint = b""
    on_stream: OnStream | None = None
    """Where it is queued, if it is stream-ordered."""

    def __init__(self, arguments: Arguments, arrays: list[Any]) -> None:
        self.label, rank, self.level, self.op_name, self.root, self.groups, axes, sends, recvs = arguments
        self.op: MPI.Op | None = None
        """Set for each call: all ops of the user's have one name."""
        self.serial = next(_serials)
        self.sends, self.recvs = _listing(sends), _listing(recvs)
        self.axes = _axes(axes, self.sends, self.groups or ()) if self.sends else {}
        sketches = [sketch for side in (sends, recvs) if side for sketch in side.sketches]
        self.count = len(sketches)
        self.devices: dict[bytes, Device] = {sketch[-1].uuid: sketch[-1] for sketch in sketches}
        self._allocations = {
            (place, place.identify(address)): (address, weakref.ref(array) if array_kinds.is_fixed(array) else None)
            for (address, *_, place), array in zip(sketches, arrays, strict=True)
            if address
        }
        if self.recvs:
            self._check_destinations(self.recvs, rank)
        if self.recvs and self.op_name:
            _check_arithmetic(self.recvs, self.op_name)

    def __str__(self) -> str:
        return f"{self.label} of {self.count} arrays"

    def on(self, on_stream: OnStream) -> "ListCall":
        self.on_stream = on_stream
        return self

    @property
    def allocation_count(self) -> int:
        return sum(bool(identity) for _, identity in self._allocations)

    def is_current(self) -> bool:
        """Whether its allocations still live. Asking the driver is slow, and needless while an array holds one."""
        for (place, identity), (address, holder) in self._allocations.items():
            if not (holder and holder() is not None) and place.identify(address) != identity:
                return False
        return True

    def _check_destinations(self, recvs: Listing, rank: int) -> None:
        twins, sends = recvs.twins(), self.sends.views if self.sends else {}
        group = next((group for group in self.groups or () if rank in group), (rank,))
        targets = {}
        for name, view in recvs.views.items():
            if view.nbytes and view.repeats_itself:
                raise BufferError(f"{recvs.argument}{name} cannot be a destination: some of its items share memory")
            own = sends[name].shard(self.axes[name], group.index(rank), len(group)) if name in sends else None
            if name not in twins and not (own and own.items == view.items):
                targets[recvs.argument + name] = view
        if pair := views.first_overlap(targets, {f"sendbufs{name}": view for name, view in sends.items()}):
            raise ValueError(f"{pair[0]} and {pair[1]} overlap without being the same array")


def allreduce(comm: MPI.Comm, keep: list[Any], arrays: Any, op: MPI.Op, level: int) -> Arguments:
    """Read the arguments of Allreduce_many, and add the arrays to `keep`."""
    name = op_name(checked_op(op))
    if not op:
        raise MPI.Exception(MPI.ERR_OP)
    return Arguments("Allreduce_many", 0, _level(level), name, recvs=_read(keep, "arrays", arrays, True))


def bcast(comm: MPI.Comm, keep: list[Any], arrays: Any, root: int, level: int) -> Arguments:
    """Read the arguments of Bcast_many, and add the arrays to `keep`."""
    rank, root = comm.rank, checked_root(root, comm.size)
    read = _read(keep, "arrays", arrays, rank != root)
    sends, recvs = (read, None) if rank == root else (None, read)
    return Arguments("Bcast_many", rank, _level(level), root=root, sends=sends, recvs=recvs)


def sharded(
    comm: MPI.Comm, keep: list[Any], sendbufs: Any, recvbufs: Any, groups: Any, axes: Any, root: int, level: int
) -> Arguments:
    """Read the arguments of Bcast_sharded, and add the arrays to `keep`."""
    rank, root, groups = comm.rank, checked_root(root, comm.size), _groups(groups, comm.size)
    member = any(rank in group for group in groups)
    if (recvbufs is None) == member:
        raise ValueError(
            f"rank {rank} is in {'a' if member else 'no'} group, so its recvbufs must{' not' * member} be None"
        )
    sends = _read(keep, "sendbufs", sendbufs, False) if rank == root else None
    recvs = _read(keep, "recvbufs", recvbufs, True) if member else None
    axes = _frozen(axes) if sends else None
    return Arguments("Bcast_sharded", rank, _level(level), None, root, groups, axes, sends, recvs)


def _subscript(key: Any) -> str:
    """The text by which ranks match a key."""
    return f"[{key.item() if isinstance(key, np.generic) else key!r}]"


def _level(level: Any) -> int:
    if level not in (0, 1):
        raise ValueError(f"memory_level must be 0 or 1, not {level!r}")
    return int(level)


def _read(keep: list[Any], argument: str, arrays: Any, writable: bool) -> _Arrays:
    keys = None
    # Not every mapping says that it is one: PyTorch's ParameterDict does not.
    if hasattr(arrays, "keys") and hasattr(arrays, "values"):
        keys, arrays = tuple(arrays.keys()), arrays.values()
    elif hasattr(arrays, "shape") or not isinstance(arrays, Iterable) or isinstance(arrays, set | frozenset | Wrapper):
        raise TypeError(f"{argument} must be a list or a dict of arrays, not {type(arrays).__name__}")
    arrays = list(arrays)
    keep += arrays
    sketches: list[Sketch] = []
    try:
        for array in arrays:
            sketches.append(views.sketch(array, writable))
    except (TypeError, BufferError) as error:
        key = keys[len(sketches)] if keys else len(sketches)
        raise type(error)(f"cannot take {argument}[{key!r}]: {error}") from None
    return _Arrays(argument, keys, tuple(sketches))


def _listing(arrays: _Arrays | None) -> Listing | None:
    if arrays is None:
        return None
    named = {}
    for key, sketch in zip(arrays.keys or itertools.count(), arrays.sketches, strict=False):
        try:
            named[_subscript(key)] = views.view_of(sketch)
        except TypeError as error:
            raise TypeError(f"cannot take {arrays.argument}[{key!r}]: {error}") from None
    if len(named) < len(arrays.sketches):
        raise ValueError(f"two keys of {arrays.argument} have the same repr, which is how ranks match them")
    return Listing(arrays.argument, dict(sorted(named.items())) if arrays.keys else named)


def _groups(groups: Any, size: int) -> Groups:
    try:
        result = tuple(tuple(map(operator.index, group)) for group in groups)
    except TypeError:
        raise TypeError(f"groups must be lists of ranks, such as [[0, 1], [2, 3]], not {groups!r}") from None
    ranks = [rank for group in result for rank in group]
    if not all(result):
        raise ValueError(f"group {result.index(())} is empty")
    for rank, count in Counter(ranks).items():
        if not 0 <= rank < size:
            raise ValueError(f"groups name rank {rank}, but the last is {size - 1}")
        if count > 1:
            raise ValueError(f"groups name rank {rank} more than once")
    return result


def _frozen(axes: Any) -> Any:
    """None, an axis for all, or pairs of a subscript and an axis with whether all arrays must be named."""

    def axis(value: Any) -> int | None:
        try:
            return None if value is None else operator.index(value)
        except TypeError:
            raise TypeError(f"an axis is an integer, or None for a replicated array, not {value!r}") from None

    if isinstance(axes, Mapping):
        return tuple((_subscript(key), axis(value)) for key, value in axes.items()), False
    if isinstance(axes, Sequence):
        return tuple((_subscript(index), axis(value)) for index, value in enumerate(axes)), True
    return axis(axes)


def _axes(frozen: Any, sends: Listing, groups: Groups) -> dict[str, int | None]:
    pairs, complete = frozen if isinstance(frozen, tuple) else (dict.fromkeys(sends.views, frozen), True)
    given = dict(pairs)
    if unknown := [name for name in given if name not in sends.views]:
        raise ValueError(
            f"there is an axes{unknown[0]} but no sendbufs{unknown[0]}: give both as lists, or both as dicts"
        )
    if complete and len(given) < len(sends.views):
        raise ValueError(f"axes has {len(given)} entries for {len(sends.views)} arrays")
    axes: dict[str, int | None] = dict.fromkeys(sends.views)
    for name, axis in given.items():
        shape = sends.views[name].shape
        if axis is None:
            continue
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"sendbufs{name} has the shape {shape}, and so no axis {axis}")
        for group in groups:
            if shape[axis] % len(group):
                raise ValueError(
                    f"axis {axis} of sendbufs{name}, of shape {shape}, does not divide by {len(group)} ranks"
                )
        axes[name] = axis % len(shape)
    return axes


def _check_arithmetic(listing: Listing, op: str) -> None:
    """Refuse an op now: the library would refuse one type only after others had been combined."""
    for name, view in listing.views.items():
        try:
            element = elements.of_name(view.type)
            defined = {reduction.op for reduction in element.reductions.values()}
        except (TypeError, ValueError, KeyError, BufferError):
            defined = set()
        if not defined or (hasattr(MPI, op) and op not in defined):
            raise TypeError(f"{op} cannot combine arrays{name}, whose type is {view.type}")

"""The calls on buffers that involve no other rank, such as Datatype.Pack and Op.Reduce_local."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from mpi4py import MPI

from ..._calls import Buffer, describe, kinds
from ..._calls.arguments import BUILDERS
from ..._calls.specs import whole_array
from ..._device.base import ReduceCopy
from ..._device.strides import StridedCopy
from ..._diagnostics.counters import count_call, count_fallback
from ..._diagnostics.staging import IRREGULAR
from ..._engine import producers
from ..._engine.channels.transfers import layout_of
from ..._errors import UnsupportedError, error_text
from ..._runtime import world
from ..._transports import library
from ..._transports.bounce import Staging
from ..._transports.context import process_defaults
from ..point_to_point import attachable
from .screen import Function, screen, signature_of

_at = MPI.buffer.fromaddress


@contextlib.contextmanager
def _staged(label: str, source: Buffer, target: Buffer | None) -> Iterator[Staging]:
    """Host copies with the same layout. The producers must have finished."""
    with contextlib.closing(Staging(process_defaults(), label, source, target, keep_layout=True)) as staging:
        staging.fill(recv_too=True)
        yield staging
        staging.flush(target.nbytes if target else 0)
    count_call(label, "staged", source.nbytes)


def _await(source: Buffer, target: Buffer | None) -> None:
    producers.wait_for(source, target, process_defaults().settings.sync_device)


def _pack(name: str, native: Function, /, *arguments: Any, **keywords: Any) -> int:
    given, label, unpacks = (
        signature_of(native).bind(*arguments, **keywords).arguments,
        f"Datatype.{name}",
        name[0] == "U",
    )
    datatype, position = given.pop("self"), given["position"]
    typed_key, packed_key = ("outbuf", "inbuf") if unpacks else ("inbuf", "outbuf")
    length = whole_array(given[typed_key], MPI.BYTE, unpacks).span
    count = length // datatype.extent
    typed = describe([given[typed_key], count, datatype], unpacks)
    is_external = "datarep" in given
    needed = datatype.Pack_external_size(given["datarep"], count) if is_external else typed.nbytes
    packed = whole_array(given[packed_key], MPI.BYTE, not unpacks)
    if position < 0 or position + needed > packed.span:
        raise MPI.Exception(MPI.ERR_TRUNCATE if position >= 0 else MPI.ERR_ARG)
    packed = Buffer(packed.address + position, needed, needed, packed.element, packed.device, packed.stream)
    source, target = (packed, typed) if unpacks else (typed, packed)
    _await(source, target)
    if not needed or (not is_external and _copy_on_gpu(label, source, target)):
        return int(position + needed)
    with _staged(label, source, target) as staging:
        assert staging.send and staging.recv
        on_host = {"inbuf": staging.send, "outbuf": staging.recv}
        given[typed_key] = _at(on_host[typed_key].address, count * datatype.extent)
        given[packed_key], given["position"] = _at(on_host[packed_key].address, needed), 0
        return int(position + native(datatype, **given))


def _copy_on_gpu(label: str, source: Buffer, target: Buffer) -> bool:
    """Pack or unpack with the kernel, if it can. Libraries pack for their own use by dropping the gaps."""
    if source.device is not target.device or source.device.is_host:
        return False
    layouts = [layout_of(buffer, buffer.parts()[0]) for buffer in (target, source)]
    if not (layouts[0] and layouts[1]):
        count_fallback(label, "direct", IRREGULAR, trouble=False)
        return False
    source.device.stream.copy_strided([StridedCopy(layouts[0], layouts[1], source.nbytes)])
    source.device.stream.synchronize()
    count_call(label, "direct", source.nbytes)
    return True


def _reduce_local(native: Function, self: MPI.Op, inbuf: Any, inoutbuf: Any) -> None:
    label = "Op.Reduce_local"
    if inbuf is None or inbuf is MPI.IN_PLACE:
        raise TypeError(f"{label} takes two buffers, and has no form in place")
    call = BUILDERS[kinds.ALLREDUCE](world.comm_self(), inbuf, inoutbuf, self)
    source, target = call.send, call.recv
    assert source and target
    _await(source, target)
    if call.nbytes and source.device is target.device and not target.device.is_host:
        try:
            if call.reduction is None:
                raise ValueError("only the MPI library knows the op or the datatype")
            work = ReduceCopy([source.address, target.address], [target.address], call.nbytes)
            queue = target.device.prepare([work], call.reduction)
        except ValueError as error:
            count_fallback(label, "direct", error_text(error), trouble=False)
        else:
            queue()
            target.device.stream.synchronize()
            count_call(label, "direct", call.nbytes)
            return
    library.check_own_arithmetic(label, target, self)
    with _staged(label, source, target) as staging:
        assert staging.send and staging.recv
        native(self, staging.send.spec(), staging.recv.spec())


def _assign(native: Function, self: MPI.buffer, key: Any, value: Any) -> None:
    source = describe([value, MPI.BYTE], False)
    _await(source, None)
    with _staged("buffer.__setitem__", source, None) as staging:
        assert staging.send
        native(self, key, _at(staging.send.address, source.nbytes))


def _attach(native: Function, *arguments: Any, **keywords: Any) -> None:
    *owner, buf = *arguments, *keywords.values()
    native(*owner, attachable(buf))


def _refuse(native: Function, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(f"{native.__qualname__} cannot take a device array: pass a copy on the host")


def install() -> None:
    for name in "Pack", "Unpack", "Pack_external", "Unpack_external":
        screen(MPI.Datatype, name, functools.partial(_pack, name))
    screen(MPI.Op, "Reduce_local", _reduce_local)
    screen(MPI.buffer, "__setitem__", _assign)
    for owner in MPI, MPI.Comm, MPI.Session:
        screen(owner, "Attach_buffer", _attach)
    for name in "loads", "loads_oob":
        screen(MPI.Pickle, name, _refuse)
    screen(MPI.Comm, "Iagree", _refuse)

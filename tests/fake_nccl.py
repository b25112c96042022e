"""libnccl's functions for the fake GPU. Like the real ones they do not use MPI, and a kernel waits on its stream
until every rank has launched it.

It holds its caller to NCCL's guide. A communicator must be nonblocking, and have one thread inside at a time. A call
takes effect only after some polls, and until then only a poll or an abort may follow. After an error only an abort
may. A communicator is finalized before it is destroyed.
"""

import contextlib
import ctypes
import functools
import itertools
import socket
import struct
import threading
import uuid
from multiprocessing import connection

import numpy as np

import fake_gpu
from mpicache._device.host import view

SUCCESS, SYSTEM_ERROR, IN_PROGRESS = 0, 2, 7
_OPS = np.add, np.multiply, np.fmax, np.fmin
_TYPES = tuple(map(np.dtype, ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")))
_POLLS = 3

live = {}
broken_rules = []
"""The product takes an exception for a failure of NCCL's, and goes on. So tests look here too."""
faults = {}
"""By the number of a communicator's call, with its start as 0: "error" or "silence" in place of its effect."""

_handles = itertools.count(1)
_listeners = {}
_group = threading.local()


def _require(condition, rule):
    if not condition:
        broken_rules.append(rule)
        raise AssertionError(rule)


def _array(address, count, kind):
    nbytes = count * _TYPES[kind].itemsize
    _require(fake_gpu._region(address), "an address must be on a GPU")
    return view(fake_gpu._reach(address, nbytes), nbytes, _TYPES[kind])


class _Communicator:
    """One rank's state in a fake NCCL communicator."""

    def __init__(self, size, rank):
        self.size, self.rank, self.links = size, rank, []
        self.status, self.aborted, self.finalized = SUCCESS, False, False
        self.inside, self.calls = threading.Lock(), itertools.count()

    def begin(self, effect):
        """`effect` is tried in each later poll, until it returns True."""
        self.status, self.effect, self.polls = IN_PROGRESS, effect, 0
        self.fault, self.thread = faults.get(next(self.calls)), threading.get_ident()
        return IN_PROGRESS

    def poll(self):
        if self.status == IN_PROGRESS:
            _require(self.thread == threading.get_ident(), "a call is polled by the thread that made it")
            self.polls += 1
            if self.polls >= _POLLS and self.fault == "error":
                self.status = SYSTEM_ERROR
            elif self.polls >= _POLLS and not self.fault and self.effect():
                self.status = SUCCESS
        return self.status

    def connect(self, name):
        if self.rank:
            with contextlib.suppress(ConnectionError):
                self.links.append(connection.Client(name, "AF_UNIX"))
            return bool(self.links)
        with contextlib.suppress(BlockingIOError):
            self.links.append(connection.Connection(_listeners[name].accept()[0].detach()))
        if len(self.links) == self.size - 1:
            _listeners.pop(name).close()
        return name not in _listeners

    def everyone(self, value):
        if self.rank:
            self.links[0].send((self.rank, value))
            return self.links[0].recv()
        values = [each for _, each in sorted([(0, value), *(link.recv() for link in self.links)], key=lambda x: x[0])]
        for link in self.links:
            link.send(values)
        return values

    def launch(self, stream, parts):
        def kernel():
            # An abort, here or on a peer, ends it.
            with contextlib.suppress(OSError, EOFError):
                given = self.everyone([item for give, _ in parts for item in give()])
                for number, (_, take) in enumerate(parts):
                    take(given, number)

        stream.queue(lambda: self.aborted or kernel())
        return True


@contextlib.contextmanager
def _entered(handle, idle=True):
    comm = live.get(handle.value)
    _require(comm, "a communicator must be alive")
    _require(comm.inside.acquire(blocking=False), "no other thread may be inside a communicator")
    try:
        _require(not idle or comm.status == SUCCESS, "the last call must have succeeded")
        yield comm
    finally:
        comm.inside.release()


def ncclGetVersion(version):
    version[0] = 22809
    return SUCCESS


def ncclGetErrorString(status):
    return b"error %d" % status


def ncclGetUniqueId(identity):
    name = f"\0mpicache-test-{uuid.uuid4()}"
    listener = _listeners[name] = socket.socket(socket.AF_UNIX)
    listener.bind(name)
    listener.listen(64)
    listener.setblocking(False)
    ctypes.memmove(identity, name.encode(), len(name))
    return SUCCESS


def ncclCommInitRankConfig(handle, size, identity, rank, config):
    nbytes, magic, version, blocking = struct.unpack_from("NIIi", bytes(config.contents))
    _require((nbytes, magic) == (ctypes.sizeof(config.contents), 0xCAFEBEEF), "a config must be initialized")
    _require(version >= 21400 and blocking == 0, "a communicator that may be aborted must be nonblocking")
    handle[0] = next(_handles)
    comm = live[handle[0]] = _Communicator(size, rank)
    return comm.begin(functools.partial(comm.connect, bytes(identity).rstrip(b"\0").decode()))


def ncclCommGetAsyncError(handle, status):
    with _entered(handle, idle=False) as comm:
        status[0] = comm.poll()
    return SUCCESS


def ncclCommCount(handle, count):
    with _entered(handle) as comm:
        count[0] = comm.size
    return SUCCESS


def ncclCommFinalize(handle):
    with _entered(handle) as comm:
        _require(not comm.finalized, "a communicator is finalized once")
        comm.finalized = True
        return comm.begin(lambda: True)


def ncclCommDestroy(handle):
    with _entered(handle) as comm:
        _require(comm.finalized, "a communicator must be finalized first, or destroying it blocks")
        for link in live.pop(handle.value).links:
            link.close()
    return SUCCESS


def ncclCommAbort(handle):
    if not handle:
        return SUCCESS
    with _entered(handle, idle=False) as comm:
        comm.aborted = True
        # A kernel may be reading the links, so they stay open.
        for link in live.pop(handle.value).links:
            with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
                same.shutdown(socket.SHUT_RDWR)
    return SUCCESS


def ncclGroupStart():
    _group.parts = []
    return SUCCESS


def ncclGroupEnd():
    parts = vars(_group).pop("parts")
    if not parts:
        return SUCCESS
    handle, stream, _ = parts[0]
    with _entered(handle) as comm:
        return comm.begin(functools.partial(comm.launch, stream, [part for *_, part in parts]))


def _add(handle, stream, give, take):
    """Every rank's `give` runs, and then `take` with what all ranks' parts gave, and its own number among the parts."""
    with _entered(handle) as comm:
        _require(not comm.finalized, "a finalized communicator takes no calls")
        _group.parts.append((handle, stream, (give, take)))
    return SUCCESS


def _collective(handle, stream, give, take):
    return _add(handle, stream, lambda: [give()], lambda given, number: take([each[number] for each in given]))


def _reduction(send, recv, count, kind, op, handle, stream, part):
    @np.errstate(all="ignore")
    def take(values):
        if part is not None:
            # Not in the order of the ranks.
            result = functools.reduce(_OPS[op], values[::-1])[part]
            _array(recv, len(result), kind)[:] = result

    return _collective(handle, stream, lambda: _array(send, count, kind).copy(), take)


def ncclAllReduce(send, recv, count, kind, op, handle, stream):
    return _reduction(send, recv, count, kind, op, handle, stream, slice(None))


def ncclReduce(send, recv, count, kind, op, root, handle, stream):
    part = slice(None) if root == live[handle.value].rank else None
    return _reduction(send, recv, count, kind, op, handle, stream, part)


def ncclReduceScatter(send, recv, count, kind, op, handle, stream):
    comm, nbytes = live[handle.value], count * _TYPES[kind].itemsize
    in_place = recv == send + comm.rank * nbytes
    _require(in_place or not 0 <= recv - send < comm.size * nbytes, "in place, a rank receives into its own block")
    part = slice(comm.rank * count, (comm.rank + 1) * count)
    return _reduction(send, recv, count * comm.size, kind, op, handle, stream, part)


def ncclBroadcast(send, recv, count, kind, root, handle, stream):
    is_root = root == live[handle.value].rank
    return _collective(
        handle,
        stream,
        lambda: _array(send, count, kind).copy() if is_root else None,
        lambda values: np.copyto(_array(recv, count, kind), values[root]),
    )


def ncclAllGather(send, recv, count, kind, handle, stream):
    return _collective(
        handle,
        stream,
        lambda: _array(send, count, kind).copy(),
        lambda values: np.copyto(_array(recv, count * len(values), kind), np.concatenate(values)),
    )


def ncclSend(address, count, kind, peer, handle, stream):
    return _add(handle, stream, lambda: [(peer, _array(address, count, kind).copy())], lambda *_: None)


def ncclRecv(address, count, kind, peer, handle, stream):
    rank = live[handle.value].rank
    return _add(handle, stream, list, lambda given, _: np.copyto(_array(address, count, kind), dict(given[peer])[rank]))

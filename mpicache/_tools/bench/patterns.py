"""The calls that real programs make, each as one pass of a loop."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from .by_hand import ByHand

_K, _M = 1 << 10, 1 << 20
_WIDE = (16 * _K, _M, 16 * _M)
_MESSAGES = (4, *_WIDE, 256 * _M)
_HOST = (32, _K, 16 * _K, 256 * _K, 16 * _M)
_KERNELS_IN_STEP = 20


class Loop(NamedTuple):
    """One pass, and whether its results are right."""

    run: Callable[[], object]
    is_right: Callable[[], Any]


class Face(NamedTuple):
    """What a halo exchange sends and receives under one tag."""

    tag: int
    sent: Any
    received: Any
    dest: int
    source: int


class Scene:
    """What a pattern is made from: a communicator, NumPy or CuPy, and a size. Rank r's arrays hold r + 1."""

    def __init__(self, comm: Any, xp: Any, nbytes: int) -> None:
        self.comm, self.xp, self.count = comm, xp, max(1, nbytes // 4)
        self.rank, self.size = comm.rank, comm.size
        self.total = self.size * (self.size + 1) // 2
        self.block = max(1, self.count // self.size)
        self.after, self.before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.owned: list[Any] = []
        """The MPI objects to free afterwards."""

    def pair(self, sent: int = 0, received: int = 0) -> tuple[Any, Any]:
        """An array to send and one to receive into, of the scene's size unless counts are given."""
        return self.xp.full(sent or self.count, self.rank + 1, "f4"), self.xp.zeros(
            received or sent or self.count, "f4"
        )

    def there_and_back(self, send: Callable[[int], object], recv: Callable[[int], object], latest: list[Any]) -> Loop:
        """A round trip in each pair of ranks, which leaves its result in `latest`. An odd rank out does nothing."""
        other = self.rank ^ 1
        if other == self.size:
            return Loop(lambda: None, lambda: True)
        first, second = (send, recv) if self.rank < other else (recv, send)
        return Loop(lambda: (first(other), second(other)), lambda: (latest[0] == other + 1).all())

    def summing(self, run: Callable[[], object], result: Any) -> Loop:
        return Loop(run, lambda: (result == self.total).all())

    def gathering(self, run: Callable[[], object], result: Any, matters: bool = True) -> Loop:
        expected = self.xp.repeat(self.xp.arange(1, self.size + 1), self.block)
        return Loop(run, lambda: not matters or (result == expected).all())


def _same(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return scene.summing(lambda: comm.Allreduce(x, y), y)


def _spec(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return scene.summing(lambda: comm.Allreduce([x, MPI.FLOAT], [y, MPI.FLOAT], op=MPI.SUM), y)


def _counts(scene: Scene) -> Loop:
    comm, (x, y), count = scene.comm, scene.pair(), scene.count
    return scene.summing(lambda: comm.Allreduce([x, count, MPI.FLOAT], [y, count, MPI.FLOAT]), y)


def _maximum(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return Loop(lambda: comm.Allreduce(x, y, MPI.MAX), lambda: (y == scene.size).all())


def _views(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return scene.summing(lambda: comm.Allreduce(x.ravel(), y[:]), y)


def _varying(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(2 * scene.count)
    lengths = (scene.count + step % scene.count for step in itertools.count())
    return scene.summing(lambda: comm.Allreduce(x[: (length := next(lengths))], y[:length]), y[: scene.count])


def _torch(scene: Scene) -> Loop:
    comm, torch = scene.comm, importlib.import_module("torch")
    x = torch.full((scene.count,), scene.rank + 1.0, device=f"cuda:{scene.xp.cuda.Device().id}")
    y = torch.zeros_like(x)
    return scene.summing(lambda: comm.Allreduce(x, y), y)


def _jax(scene: Scene) -> Loop:
    comm, (_, y) = scene.comm, scene.pair()
    x = importlib.import_module("jax.numpy").full(scene.count, scene.rank + 1, "f4").block_until_ready()
    return scene.summing(lambda: comm.Allreduce(x, y), y)


def _eight_requests(scene: Scene) -> Loop:
    comm, pairs = scene.comm, [scene.pair() for _ in range(8)]
    return scene.summing(lambda: MPI.Request.Waitall([comm.Iallreduce(x, y) for x, y in pairs]), pairs[-1][1])


def _one_request(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return scene.summing(lambda: comm.Iallreduce(x, y).Wait(), y)


def _on_stream(scene: Scene) -> Loop:
    comm, (x, y), stream = scene.comm, scene.pair(), scene.xp.cuda.get_current_stream()
    return scene.summing(lambda: comm.Allreduce(x, y, stream=stream), y)


def _step(scene: Scene, on_stream: bool = False) -> Loop:
    """Short kernels of the program's own, and then an Allreduce."""
    comm, xp, (x, y) = scene.comm, scene.xp, scene.pair()

    def run() -> None:
        for _ in range(_KERNELS_IN_STEP):
            xp.negative(x, out=x)
        comm.Allreduce(x, y, stream=xp.cuda.get_current_stream() if on_stream else None)

    return scene.summing(run, y)


def _step_as_graph(scene: Scene) -> Loop:
    step = _step(scene, on_stream=True)
    with scene.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        step.run()
        graph = stream.end_capture()
    return Loop(graph.launch, step.is_right)


def _lowercase(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    latest = [y]
    return Loop(lambda: latest.__setitem__(0, comm.allreduce(x)), lambda: (latest[0] == scene.total).all())


def _lowercase_bcast(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    latest, sent = [y], None if scene.rank else x
    return Loop(lambda: latest.__setitem__(0, comm.bcast(sent)), lambda: (latest[0] == 1).all())


def _lowercase_send(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    latest = [y]
    return scene.there_and_back(
        lambda other: comm.send(x, other), lambda other: latest.__setitem__(0, comm.recv(source=other)), latest
    )


def _bcast(scene: Scene) -> Loop:
    comm, (x, _) = scene.comm, scene.pair()
    return Loop(lambda: comm.Bcast(x), lambda: (x == 1).all())


def _reduce(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return Loop(lambda: comm.Reduce(x, y), lambda: scene.rank or (y == scene.total).all())


def _scan(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return Loop(lambda: comm.Scan(x, y), lambda: (y == sum(range(scene.rank + 2))).all())


def _gather(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(scene.block, scene.block * scene.size)
    return scene.gathering(lambda: comm.Gather(x, y), y, matters=not scene.rank)


def _scatter(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(scene.block * scene.size, scene.block)
    return Loop(lambda: comm.Scatter(x, y), lambda: (y == 1).all())


def _allgather(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(scene.block, scene.block * scene.size)
    return scene.gathering(lambda: comm.Allgather(x, y), y)


def _alltoall(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(scene.block * scene.size)
    return scene.gathering(lambda: comm.Alltoall(x, y), y)


def _alltoall_2x(scene: Scene) -> Loop:
    """Alltoall of the bytes that a rank sends in the neighbour pattern, whose size is that of one of two blocks."""
    return _alltoall(Scene(scene.comm, scene.xp, 2 * 4 * scene.count))


def _alltoallv(scene: Scene) -> Loop:
    comm, (x, y), counts = scene.comm, scene.pair(scene.block * scene.size), [scene.block] * scene.size
    return scene.gathering(lambda: comm.Alltoallv([x, counts], [y, counts]), y)


def _reduce_scatter(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair(scene.block * scene.size, scene.block)
    return scene.summing(lambda: comm.Reduce_scatter_block(x, y), y)


def _sendrecv(scene: Scene) -> Loop:
    comm, (x, y), after, before = scene.comm, scene.pair(), scene.after, scene.before
    return Loop(lambda: comm.Sendrecv(x, after, 0, y, before), lambda: (y == before + 1).all())


def _pingpong(scene: Scene) -> Loop:
    comm, (x, y) = scene.comm, scene.pair()
    return scene.there_and_back(functools.partial(comm.Send, x), functools.partial(comm.Recv, y), [y])


def _receives_first(comm: Any, faces: list[Face], owned: list[Any]) -> Callable[[], None]:
    def run() -> None:
        receives = [comm.Irecv(y, source, tag) for tag, _, y, _, source in faces]
        MPI.Request.Waitall(receives + [comm.Isend(x, dest, tag) for tag, x, _, dest, _ in faces])

    return run


def _sends_first(comm: Any, faces: list[Face], owned: list[Any]) -> Callable[[], None]:
    def run() -> None:
        sends = [comm.Isend(x, dest, tag) for tag, x, _, dest, _ in faces]
        MPI.Request.Waitall(sends + [comm.Irecv(y, source, tag) for tag, _, y, _, source in faces])

    return run


def _persistent(comm: Any, faces: list[Face], owned: list[Any]) -> Callable[[], None]:
    requests = [comm.Recv_init(y, source, tag) for tag, _, y, _, source in faces]
    requests += [comm.Send_init(x, dest, tag) for tag, x, _, dest, _ in faces]
    owned += requests

    def run() -> None:
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    return run


def _halo(exchange: Callable[[Any, list[Face], list[Any]], Callable[[], None]], scene: Scene) -> Loop:
    """Six faces of the scene's size, three to each neighbour in a ring."""
    sides = itertools.cycle([(scene.after, scene.before), (scene.before, scene.after)])
    comm, faces = scene.comm, [Face(tag, *scene.pair(), *next(sides)) for tag in range(6)]
    if isinstance(comm, ByHand):
        twins = [face._replace(sent=comm.host(face.sent), received=comm.host(face.received)) for face in faces]
        on_host = exchange(comm.plain, twins, scene.owned)
        run = comm.around(on_host, [face.sent for face in faces], [face.received for face in faces])
    else:
        run = exchange(comm, faces, scene.owned)
    return Loop(run, lambda: all((face.received == face.source + 1).all() for face in faces))


def _neighbour(scene: Scene) -> Loop:
    scene.owned.append(ring := scene.comm.Create_cart([scene.size], [True]))
    x, y = scene.pair(2 * scene.count)
    return Loop(lambda: ring.Neighbor_alltoall(x, y), lambda: y[0] == scene.before + 1)


def _transpose(scene: Scene) -> Loop:
    """Alltoallw with subarray types, as FFT codes make it."""
    comm, ranks = scene.comm, range(scene.size)
    width = max(1, int((scene.count / scene.size) ** 0.5))
    side = width * scene.size
    x, y = scene.pair(width * side)
    columns = [MPI.FLOAT.Create_subarray([width, side], [width] * 2, [0, each * width]).Commit() for each in ranks]
    rows = [MPI.FLOAT.Create_subarray([side, width], [width] * 2, [each * width, 0]).Commit() for each in ranks]
    scene.owned += columns + rows
    blocks = [1] * scene.size, [0] * scene.size
    return Loop(
        lambda: comm.Alltoallw([x, blocks, columns], [y, blocks, rows]), lambda: y[-1] == scene.size * y[0] != 0
    )


class Pattern(NamedTuple):
    """A loop, and its usual sizes."""

    make: Callable[[Scene], Loop]
    sizes: tuple[int, ...]
    on_host: bool = False
    library: str | None = None
    """The array library that it needs, besides CuPy."""
    by_hand: bool = False
    """ByHand can stand in for the communicator."""
    by_library: bool = True
    """A CUDA-aware MPI library can run it."""


PATTERNS = {
    "same": Pattern(_same, (4, *_WIDE), by_hand=True),
    "spec": Pattern(_spec, (4, *_WIDE)),
    "views": Pattern(_views, (4, *_WIDE)),
    "varying": Pattern(_varying, (4, *_WIDE)),
    "torch": Pattern(_torch, (4, *_WIDE), library="torch"),
    "jax": Pattern(_jax, (4, *_WIDE), library="jax"),
    "broadcast": Pattern(_bcast, (4, *_WIDE)),
    # Open MPI adds on the host in its nonblocking collectives, and crashes.
    "iallreduce8": Pattern(_eight_requests, _WIDE, by_library=False),
    "stream": Pattern(_on_stream, (_M,), by_library=False),
    "step": Pattern(_step, (_M,), by_library=False),
    "step_stream": Pattern(functools.partial(_step, on_stream=True), (_M,), by_library=False),
    "step_graph": Pattern(_step_as_graph, (_M,), by_library=False),
    "lower": Pattern(_lowercase, _WIDE),
    "lower_bcast": Pattern(_lowercase_bcast, _WIDE),
    "lower_send": Pattern(_lowercase_send, _WIDE),
    "sendrecv": Pattern(_sendrecv, _MESSAGES, by_hand=True),
    "pingpong": Pattern(_pingpong, _MESSAGES, by_hand=True),
    "halo6": Pattern(functools.partial(_halo, _receives_first), _WIDE, by_hand=True),
    "halo6_sends_first": Pattern(functools.partial(_halo, _sends_first), _WIDE, by_hand=True),
    "halo6_persistent": Pattern(functools.partial(_halo, _persistent), _WIDE, by_hand=True),
    "neighbour": Pattern(_neighbour, _WIDE),
    "alltoall_2x": Pattern(_alltoall_2x, _WIDE),
    "alltoall": Pattern(_alltoall, _WIDE[1:]),
    "alltoallw": Pattern(_transpose, _WIDE[1:]),
    "alltoallv": Pattern(_alltoallv, _WIDE),
    **{
        f"host{suffix}": Pattern(make, _HOST, on_host=True)
        for suffix, make in {
            "": _same,
            "_spec": _counts,
            "_max": _maximum,
            "_iallreduce": _one_request,
            "_bcast": _bcast,
            "_reduce": _reduce,
            "_scan": _scan,
            "_gather": _gather,
            "_scatter": _scatter,
            "_allgather": _allgather,
            "_alltoall": _alltoall,
            "_alltoallv": _alltoallv,
            "_reduce_scatter": _reduce_scatter,
        }.items()
    },
    "host_sendrecv": Pattern(_sendrecv, (32, 256 * _K), on_host=True),
    "host_halo6": Pattern(functools.partial(_halo, _receives_first), (_K, 256 * _K), on_host=True),
}

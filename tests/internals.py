"""The tests' one way to mpicache's private state. When a private name changes, only this file has to follow.

tests/unit and the fakes test or implement private units, and import those themselves. A device's own methods, as on
`places.gpu().device`, are the interface that the fake GPU implements, and any test may use them.

Importing this starts no MPI and loads no NumPy: each function imports what it needs. One that changes something takes
`patch`, which is pytest's monkeypatch, or FOR_GOOD in a script. A spy is a list that gains an item with each call.
"""

import contextlib
import dataclasses
import functools
import importlib
import threading
import types
from unittest import mock

import mpicache

FOR_GOOD = types.SimpleNamespace(setattr=lambda owner, name, value, raising=True: setattr(owner, name, value))

_BOUNDS = {
    "plans": "_control.plan_cache:_MAX_PLANS",
    "arrays in remembered lists": "_engine.call_cache:_MAX_LISTED_ARRAYS",
    "derived datatypes": "_calls.elements:_MAX_DERIVED",
    "mappings of a list": "_transports.manifest:MAX_COUNT",
    "communicators with two levels": "_transports.twolevel.levels:MAX_LIVE",
    "persistent collectives with a communicator": "_engine.persistent:_MAX_PLANNED",
    "bytes in a short pickle": "_mpi.lowercase.large_pickle:LIMIT",
    "bytes in a piece of a long pickle": "_mpi.lowercase.large_pickle:_PIECE",
    "bytes in a large array of a pickle": "_calls.pickling:_LARGE",
    "bytes of arrays that may await their receivers": "_mpi.lowercase.parcels:_MOST_PENDING",
    "seconds to wait for NCCL": "_transports.nccl:_PATIENCE",
    "nanoseconds before a thread takes a request": "_runtime.threads:_DELAY_NS",
}
# Steps of the work, for `spy`, `hook` and `fail`.
_STEPS = {
    "inspect an array": "_calls.arrays:inspect",
    "describe a collective": "_engine.entry:_describe",
    "describe a message": "_mpi.point_to_point:describe",
    "describe a list": "_calls.lists:ListCall.__init__",
    "find a datatype's runs": "_calls.runs:of_datatype",
    "run a call in the engine": "_engine.engine:Engine.run",
    "fingerprint a call": "_transports.exchange:fingerprint",
    "plan a call": "_engine.plan:Plan.__init__",
    "plan a list": "_transports.manifest:gather",
    "exchange peer info": "_control.plan_cache:PlanCache.exchange",
    "find the compiled module": "_control.shared_plane:why_not",
    "map a segment": "_device.host.shared_memory:map_segment",
    "offer descriptors": "_device.descriptors:offer",
    "fetch descriptors": "_device.descriptors:fetch",
    "read another process": "_control.shared_plane:_read",
    "write to another process": "_control.shared_plane:_write",
    "wait long for peers": "_control.monitor:Monitor._wait_long",
    "watch a request": "_engine.polling:_Poller.add",
    "make bounce buffers": "_transports.bounce:Staging.__init__",
    "make a table of strided copies": "_device.boxes:table",
    "pack a bucket": "_transports.packed_list:Packed.read",
    "unpack a bucket": "_transports.packed_list:Packed.write",
    "export an array": "_device.exports:Exports.ipc_handle",
    "send an object again": "_mpi.lowercase.objects:_collective_again",
    "search an operand for arrays": "_mpi.lowercase.objects:_operand",
    "export for a message": "_engine.channels:Channels.export",
    "map for a message": "_engine.channels:Channels.map",
    "load the kernel for messages": "_engine.channels:Channels.strided_kernel",
    "copy an array to send": "_engine.channels.transfers:Snapshot.__init__",
    "require peer access": "_transports.peer_access:require",
    "fill a peer access test": "_transports.peer_access:_Trial._fill",
    "test a pair of GPUs": "_transports.peer_access:_Trial._cross",
    "wait for a foreign stream": "_device.cuda.driver:synchronize_stream",
    "launch on NCCL": "_transports.nccl:Nccl._launch",
    "call libnccl": "_device.cuda.libnccl:Library.call",
    "NCCL start": "_device.cuda.libnccl:Communicator.start",
    "NCCL ready": "_device.cuda.libnccl:Communicator.ready",
    "NCCL broadcast": "_device.cuda.libnccl:Communicator.broadcast",
    "NCCL all_reduce": "_device.cuda.libnccl:Communicator.all_reduce",
    "NCCL finalize": "_device.cuda.libnccl:Communicator.finalize",
}
_UNITS = {
    "aware detection": "_transports.aware.detection",
    "aware": "_transports.aware",
    "datatype runs": "_calls.runs",
    "datatype layouts": "_calls.strided.layouts",
    "overlap": "_calls.overlap",
    "views": "_calls.views",
    "pickling": "_calls.pickling",
    "log": "_runtime.log",
}


def _module(name):
    return importlib.import_module(f"mpicache.{name}")


def _place(path):
    """The owner and the name of "module:Class.attribute"."""
    module, _, attribute = path.partition(":")
    *owners, name = attribute.split(".")
    return functools.reduce(getattr, owners, _module(module)), name


def _get(path):
    return getattr(*_place(path))


def _set(patch, path, value):
    owner, name = _place(path)
    assert hasattr(owner, name), f"mpicache has no {path}"
    patch.setattr(owner, name, value)


def _wrap(patch, path, around):
    original = _get(path)
    _set(patch, path, lambda *arguments, **keywords: around(original, *arguments, **keywords))


def _engine(comm):
    return _get("_mpi.engines:engine_of")(comm)


def _planner(comm):
    return _engine(comm).set_up("wrap")


def _control_plane(comm):
    return _planner(comm).context.control


# Any step or bound, by its name in the tables above.


def set_bound(patch, name, value):
    _set(patch, _BOUNDS[name], value)


def hook(patch, step, around):
    """Call `around(proceed)` in the step's place. `proceed()` does the step."""
    _wrap(patch, _STEPS[step], lambda original, *given, **named: around(functools.partial(original, *given, **named)))


def spy(patch, step):
    calls = []
    hook(patch, step, lambda proceed: calls.append(step) or proceed())
    return calls


def fail(patch, step, error):
    """Raise `error` in the step's place. Returns a spy."""
    calls = []

    def failing(_):
        calls.append(step)
        raise error

    hook(patch, step, failing)
    return calls


def unit(name):
    """A private module, for the tests of that module alone."""
    return _module(_UNITS[name])


def stale_names():
    """The entries of those tables that the package no longer has. Some serve only tests that CI skips."""
    stale = []
    for find, table in (_get, _BOUNDS), (_get, _STEPS), (_module, _UNITS):
        for path in table.values():
            try:
                find(path)
            except (ImportError, AttributeError):
                stale.append(path)
    return stale


# Parameters and the process.


def settings(**changes):
    """The defaults, whatever the environment says, with these changes. Only the control plane is the job's."""
    changes.setdefault("control_plane", parameter("control_plane"))
    return dataclasses.replace(_get("_params:Settings")(), **changes)


def parameter(name):
    """The value that this process has, by the last part of the parameter's name."""
    return getattr(_get("_params:current")().settings, name)


def without_the_compiled_module():
    """A line that makes a script run as if the install had had no compiler."""
    return "import sys; sys.modules['mpicache._core.native'] = None\n"


def transports():
    return tuple(_get("_params.kinds:TRANSPORTS"))


def launch_rank():
    """This process's rank, before MPI has started."""
    return _get("_runtime.log:launch_rank")()


def at_exit(action):
    """Run it among mpicache's own exit actions, with those that finish requests."""
    _get("_runtime.shutdown:at_exit")(_get("_runtime.shutdown:Step.PROGRESS"), action)


def forget_fallbacks():
    _get("_diagnostics.counters:_fallbacks").clear()


def forget_datatypes(patch):
    _set(patch, "_calls.elements:_by_handle", {})
    _set(patch, "_calls.elements:_by_code", {})


# Communicators.


def set_up(comm, **changes):
    """Collective. Wrap a new communicator, with `settings(**changes)` and a cache of its own."""
    given = settings(**changes)
    _engine(comm).set_up("wrap", _get("_transports.context:Local")(given, _get("_memory.pools:Pools")(given)))
    return mpicache.wrap(comm)


def set_up_files(patch, **changes):
    """Give files, windows and packing `settings(**changes)` and a cache of their own, which is returned."""
    given = settings(**changes)
    local = _get("_transports.context:Local")(given, _get("_memory.pools:Pools")(given))
    _set(patch, "_mpi.screened.files:process_defaults", lambda: local)
    _set(patch, "_mpi.screened.windows:process_defaults", lambda: local)
    _set(patch, "_mpi.screened.local:process_defaults", lambda: local)
    return local.pools


def pretend_cuda_support(patch, reported):
    _set(patch, "_transports.aware.detection:reports_support", lambda: reported)


def is_set_up(comm):
    engine = _get("_mpi.engines:find")(comm)
    return bool(engine and engine.planner)


def give_settings(patch, inter, comm):
    """An intercommunicator has no set-up, so it borrows the parameters and the cache of `comm`."""
    context = _planner(comm).context
    patch.setattr(_engine(inter), "local", context)


def is_on_one_node(comm):
    return _planner(comm).context.one_node


def agrees_through_slots(comm=None):
    """Whether the communicator has the shared-memory control plane, or else whether one on a single node would."""
    if comm is None:
        return bool(_get("_core:native")) and parameter("control_plane") == "auto"
    return _planner(comm).slots is not None


def eager_limit(comm):
    return _planner(comm).eager_limit


def starts_with_exchange(comm, method, nbytes):
    """Whether the ranks compare such a call before it runs."""
    return _planner(comm).exchanges(_get(f"_calls.kinds:{method.upper()}"), nbytes)


def has_channels(comm):
    """Whether the compiled module carries the communicator's device messages."""
    return _engine(comm).channels is not None


def offers_messages(comm, rank):
    """Whether messages to this rank can go from device to device."""
    return has_channels(comm) and _engine(comm).channels.program.is_local(rank)


def _registrations(comm):
    plans, channels = _planner(comm).context.plans, _engine(comm).channels
    return [plans.registrations, *([channels._registrations] if channels else [])]


def open_mappings(comm):
    """How many allocations of other ranks this one has mapped for the communicator's collectives and messages."""
    return sum(len(each._open) for each in _registrations(comm))


def watch_release(comm):
    """Returns a function that names what mpicache holds for the communicator, and may be called after its Free."""
    engine, context, registrations = _engine(comm), _planner(comm).context, _registrations(comm)

    def held():
        parts = {
            "engine": not engine.closed,
            "private communicator": context.control.comm,
            "channels": engine.channels,
            "mappings": any(each._open for each in registrations),
        }
        return [name for name, is_held in parts.items() if is_held]

    return held


def start_afresh(comm):
    """Collective. Forget plans, mappings and NCCL's communicator, so that the next call does everything again."""
    planner = _planner(comm)
    planner.context.plans.reset()
    planner.nccl_runs.clear()
    if nccl := planner.transports.get("nccl"):
        nccl.close()
        planner.transports["nccl"] = type(nccl)(planner.context)


def forget_plans(comm):
    """On all ranks. Unlike `start_afresh`, it closes no mapping and frees no scratch."""
    caches = [_planner(comm).context.plans]
    for cache in caches:
        cache._plans, cache._weight = {}, 0
        caches += cache.children


def remembered_calls(comm):
    return sum(key[0] == _engine(comm).serial for key in _get("_engine.call_cache:_entries"))


def stays_in_place(array):
    """Whether the call cache trusts the array to keep its memory."""
    return _get("_calls.arrays:is_fixed")(array)


def described_list(patch, comm, arrays, op):
    """The number under which Allreduce_many knows its arguments. No other rank is told."""
    calls = []
    patch.setattr(_engine(comm), "run", lambda call, _: calls.append(call))
    comm.Allreduce_many(arrays, op)
    return calls[0].serial


def send_long_pickles_without_set_up(patch):
    """As on a communicator that has no private one yet."""
    _set(patch, "_mpi.lowercase.large_pickle:_private_world", lambda: None)


def watch_scratch(patch):
    """Gives a list that gains the bytes of each block of scratch that a call asks for."""
    sizes = []

    def make(original, scratch, control, cache, segment, copies, *more, **keywords):
        sizes.append(segment * copies)
        original(scratch, control, cache, segment, copies, *more, **keywords)

    _wrap(patch, "_transports.scratch:Scratch.__init__", make)
    return sizes


def install_check(patch):
    """Do what coll_mpicache_check does at import. It takes effect on communicators that are set up with it."""
    for cls, name, method in _get("_mpi.hooks:overrides")(settings(check=True)):
        patch.setattr(cls, name, method, raising=False)


# How ranks agree.


def control_rounds(patch, comm):
    """A spy on this rank's waits for the communicator's control messages."""
    plane, rounds = _control_plane(comm), []
    wait = plane._wait
    patch.setattr(plane, "_wait", lambda *given, **named: rounds.append("wait") or wait(*given, **named))
    return rounds


def after_control_allreduce(patch, comm, action):
    """Call `action()` whenever the communicator's ranks have combined a control value."""
    plane = _control_plane(comm)
    merge = plane.allreduce
    patch.setattr(plane, "allreduce", lambda *given: (merge(*given), action())[0])


def control_allreduce(comm, value, combine):
    return _control_plane(comm).allreduce(value, combine)


def control_survey(comm, value):
    """The ranks' values by rank. On several nodes the first rank with each value stands for the others."""
    return _control_plane(comm).collect(value)


def control_first_problem(comm, problem):
    found = _control_plane(comm).first_error(problem)
    return found and str(found)


def control_traffic(patch):
    """Spies on every communicator's control messages, from its set-up on.

    `senders` has (size of the communicator, rank) for each one from another rank. Where a communicator spans several
    nodes, `surveys` has how many answers each survey brought, and `allgathers` an item whenever all hear from all.
    """
    traffic = types.SimpleNamespace(senders=[], surveys=[], allgathers=[])

    def receive(original, plane, rank):
        traffic.senders += [(plane.size, rank)] * (rank != plane.rank)
        return original(plane, rank)

    def survey(original, plane, value):
        answers = original(plane, value)
        traffic.surveys += [len(answers)] * (not plane.one_node)
        return answers

    def exchange(original, plane, data):
        traffic.allgathers += [len(data)] * (not plane.one_node)
        return original(plane, data)

    for name, around in ("receive", receive), ("collect", survey), ("allgather", exchange):
        _wrap(patch, f"_control.mpi_plane:MpiControlPlane.{name}", around)
    return traffic


def split_machines(patch, split):
    """`split(comm)` gives the ranks that are to count as being on this rank's machine."""
    _set(patch, "_control.topology:same_machine", split)


def communicators_with_two_levels():
    return len(_get("_transports.twolevel.levels:_live"))


def forget_sloppy_calls(patch):
    _set(patch, "_engine.slots:_warned_of_sloppy", False)


@contextlib.contextmanager
def progress_threads_held(comm):
    """Meanwhile no thread launches a kernel for the communicator."""
    with _planner(comm).context.plans.registrations.lock:
        yield


def read_process(process, address, nbytes):
    return _get(_STEPS["read another process"])(process, address, nbytes)


def descriptors_handle(device, address):
    return device.exports.ipc_handle(address, 1).handle


def fetch_descriptors(handle):
    return list(_get(_STEPS["fetch descriptors"])(handle))


def trust_any_user(patch):
    _set(patch, "_device.descriptors:_require_same_user", lambda link: None)


# Memory.


class Cache:
    """The pools from which a communicator takes its scratch. It may outlive the communicator."""

    def __init__(self, pools):
        self._pools = pools

    def __eq__(self, other):
        return self._pools is other._pools

    def __hash__(self):
        return id(self._pools)

    def stats(self):
        """As "pools" in mpicache.stats()."""
        return self._pools.stats()

    def empty(self):
        """Free the idle blocks. Unlike mpicache.empty_cache(), it closes no mapping."""
        self._pools.empty()


def cache_of(comm):
    return Cache(_planner(comm).context.pools)


def default_cache():
    return Cache(_get("_memory.pools:default")())


def new_cache(**changes):
    return Cache(_get("_memory.pools:Pools")(settings(**changes)))


def set_default_cache(patch, cache):
    """mpicache.empty() and the scopes then allocate from it."""
    _set(patch, "_memory.pools:_default", cache._pools)


def close_idle_mappings():
    _get("_memory.registration:close_all_idle")()


def never_sweep_by_the_clock(patch):
    """A rank then hears of a freed array only when it next exports one, as if its calls came in quick succession."""

    def deaths(original, exports):
        return original(exports) if exports._hinted else exports._deaths

    _wrap(patch, "_device.exports:Exports.deaths", deaths)


def host_view(address, nbytes, dtype):
    return _get("_device.host:view")(address, nbytes, dtype)


# Devices.


def has_real_gpu():
    """It does not start CUDA."""
    return _get("_tools.machine:gpus")()[1] is None


def host_device():
    return _get("_device:HOST")


def gpu_device(ordinal):
    return _get("_device:gpu")(ordinal)


def known_gpus():
    """The devices that have been used so far, or that the fake has installed."""
    return list(_get("_device:_gpus").values())


def frontend():
    """CuPy's adapter, or the fake in its place."""
    return _get("_device:frontend")()


def pretend_no_gpu(patch):
    """The driver finds none."""
    _set(patch, "_device:has_gpu", lambda: False)


def pretend_cupy(patch, installed):
    """Whether a GPU is possible at all, which a rank knows without starting CUDA."""
    _set(patch, "_device:gpus_possible", lambda: installed)


def gpu_lookups(patch):
    """A spy on requests for a GPU's device."""
    calls = []
    _wrap(patch, "_device:gpu", lambda original, *given: calls.append(given) or original(*given))
    return calls


def point_jax(jax, ordinal):
    """The part of select_device() that concerns JAX."""
    _get("_mpi.devices:_point_jax")(jax, ordinal)


def forget_flag_pages(comm):
    """So that the next stream-ordered call that takes a plan maps them again."""
    _planner(comm).context.flag_pages.clear()
    _get("_device.flags:own")()._pages.clear()
    _get("_transports.direct.stream_ordered:own_page").cache_clear()


def spare_flags():
    return len(_get("_device.flags:own")()._spare)


@contextlib.contextmanager
def counting_mappings(device):
    """Gives the list of the mappings that the device has opened in the block, and not closed."""
    opened, open_, close = [], device.open, device.close
    device.open = lambda handle: opened.append(base := open_(handle)) or base
    device.close = lambda base: (close(base), base in opened and opened.remove(base))
    try:
        yield opened
    finally:
        del device.open, device.close


def live_graphs():
    return len(_get("_memory.graphs:live"))


def forget_peer_access_tests(patch):
    _set(patch, "_transports.peer_access:_sound", {})


def peer_access_verdicts():
    """For each pair of GPUs that this rank has tested, whether the data arrived."""
    return list(_get("_transports.peer_access:_sound").values())


def deny_peer_access(patch, uuids):
    """The driver says that this rank's GPU cannot reach these."""
    _set(patch, "_transports.exchange:unreachable_from", lambda device: tuple(uuids))


# The MPI library.


def has_persistent_collectives():
    return _get("_transports.library:has_persistent_collectives")()


def pretend_no_persistent_collectives(patch):
    """The library is known to have none."""
    _set(patch, "_transports.library:has_persistent_collectives", lambda: False)


def refuse_persistent_collectives(patch):
    """The library turns out to have none when one is asked for."""

    def method(original, name):
        return mock.Mock(side_effect=NotImplementedError) if name.endswith("_init") else original(name)

    _wrap(patch, "_transports.library:method", method)


def why_not_aware():
    """Why the library takes no device addresses. None if it does."""
    return _get("_transports.aware.detection:unsupported")()


def pretend_not_aware(patch, reason):
    _set(patch, "_transports.aware.detection:unsupported", lambda: reason)


def pretend_aware(patch):
    """Make any library take the fake GPU's addresses."""
    from mpi4py import MPI

    import fake_gpu

    pretend_not_aware(patch, None)
    _set(patch, "_calls.buffer:_at", lambda address, n: MPI.buffer.fromaddress(fake_gpu._reach(address, n), n))


def set_aware_threshold(patch, nbytes):
    """What coll_mpicache_aware_threshold=auto stands for, which otherwise depends on the library."""
    _set(patch, "_transports.aware:threshold", lambda given: given.aware_threshold or nbytes)


def forget_library_gpu(patch):
    _set(patch, "_runtime.threads:library_gpu", None)


def library_gpu():
    """The device that mpicache's threads make current before they call a CUDA-aware library."""
    return _get("_runtime.threads:library_gpu")


# NCCL.


def live_nccl_communicators():
    return len(_get("_transports.nccl:_live"))


def close_nccl(comm):
    """Collective. End the communicator's use of NCCL, as its Free would."""
    _planner(comm).transports["nccl"].close()


def nccl_stream(device):
    return _get("_transports.nccl:_stream_of")(device)


@contextlib.contextmanager
def nccl_turn():
    """Hold the turn to launch, as another thread in a call would."""
    with _get("_transports.nccl:_launching"):
        yield


def nccl_turns(patch):
    """Returns two functions: how often the turn to launch has been asked for, and whether it is held."""
    _set(patch, "_transports.nccl:_launching", lock := mock.Mock(wraps=threading.Lock()))
    return lambda: lock.acquire.call_count, lock.locked


def libnccl_calls(patch):
    """A spy whose items are a thread's identity and the name of the function that it has called."""
    calls = []

    def noting(original, library, name, *arguments):
        calls.append((threading.get_ident(), name))
        return original(library, name, *arguments)

    _wrap(patch, _STEPS["call libnccl"], noting)
    return calls

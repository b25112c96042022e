"""A collective that some rank does not reach, or leaves."""

import re
import textwrap

import pytest

START = """
import os, signal, sys, time, numpy as np, mpicache, places
from mpi4py import MPI
from mpicache import comm
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def program(text, prelude=""):
    return prelude + START + textwrap.dedent(text)


def test_a_stuck_call_of_any_kind_logs_once_who_is_missing_and_then_goes_on(launch):
    script = """
        import logging, threading
        logged = threading.Event()
        logging.getLogger("mpicache").addFilter(lambda record: logged.set() or record.mpi_rank == comm.rank)
        def stuck(call):
            logged.clear()
            MPI.COMM_WORLD.Barrier()
            if comm.rank == 1:
                # Any message of the roll call that reached this receive would be taken for these.
                assert sorted(comm.recv() for _ in range(2)) == [0, 2]
            else:
                threading.Thread(target=lambda: logged.wait() and comm.send(comm.rank, 1)).start()
            return call()
        assert stuck(lambda: comm.allgather(1)) == [1] * 3
        mpicache.wrap(comm)
        for data in np.ones(2), np.ones(1 << 19):
            stuck(lambda: comm.Allreduce(MPI.IN_PLACE, data))
            assert (data == 3).all()
        stuck(lambda: comm.Iallreduce(MPI.IN_PLACE, np.ones(1)).Wait())
        stuck(lambda: comm.Ibarrier().Wait())
    """
    log = launch(
        "-c", program(script), ranks=3, coll_mpicache_warn_after="400ms", coll_mpicache_eager_limit="2K"
    ).stderr
    for call in (
        "allgather",
        "Allreduce of 16 bytes",
        "Allreduce of 4194304 bytes of float64, SUM",
        "Wait for Iallreduce",
        "Wait for Ibarrier",
    ):
        line = f"{call} on COMM_WORLD has waited 0.4 s. Not arrived: rank 1. Waiting: ranks 0, 2 in {call}.\n"
        assert [log.count(f"mpicache[{rank}]: {line}") for rank in range(3)] == [1, 0, 1], log
    assert "  Allreduce of 16 bytes on COMM_WORLD: native\n  Allreduce of 4194304 bytes" in log


@pytest.mark.parametrize("level", ["multiple", "funneled"])
def test_a_request_that_the_library_runs_is_watched_however_it_is_waited_for(launch, level, tmp_path):
    script = """
        import logging, pathlib
        logged = pathlib.Path(sys.argv[1])
        logging.getLogger("mpicache").addFilter(lambda record: logged.touch() or True)
        def stuck(start, wait, **keywords):
            MPI.COMM_WORLD.Barrier()
            while comm.rank and not logged.exists():
                time.sleep(0.02)
            request = start()
            if wait == "Wait":
                request.Wait()
            else:
                getattr(MPI.Request, wait)(requests=[MPI.REQUEST_NULL, request], **keywords)
            logged.unlink(missing_ok=True)
        large, small, statuses = np.ones(1 << 19), np.ones(1), []
        stuck(lambda: comm.Iallreduce(MPI.IN_PLACE, large), "Waitall", statuses=statuses)
        assert (large == 2).all() and len(statuses) == 2
        mpicache.wrap(comm)
        barrier = comm.Barrier_init()
        stuck(lambda: barrier.Start() or barrier, "Wait")
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            gpu = places.gpu()
            on_gpu, persistent = gpu.put(np.ones(1)), comm.Allreduce_init(MPI.IN_PLACE, small)
            stuck(lambda: comm.Iallreduce(MPI.IN_PLACE, on_gpu), "Waitany")
            stuck(comm.Ibarrier, "waitall")
            stuck(lambda: comm.Idup()[1], "Wait")
            for wait in "Wait", "Waitsome":
                stuck(lambda: persistent.Start() or persistent, wait)
            assert gpu.get(on_gpu) == 2 and small == 4
            # Neither a message nor a collective that has ended is a reason to log.
            MPI.Request.Waitall([ended := comm.Ibarrier()])
            time.sleep(1.5 * comm.rank)
            MPI.Request.Waitall([ended, comm.isend(1, 0) if comm.rank else comm.irecv()])
    """
    script = program(script, f"import mpi4py; mpi4py.rc.thread_level = '{level}'")
    parameters = {"coll_mpicache_warn_after": "400ms", "coll_mpicache_eager_limit": "2K"}
    log = launch("-c", script, tmp_path / "logged", ranks=2, **parameters).stderr
    expected = ["Waitall with Iallreduce", "Wait for Barrier_init"]
    if level == "multiple":
        expected += ["Waitany with Iallreduce", "waitall with Ibarrier", "Wait for Idup"]
        expected += ["Wait for Allreduce_init", "Waitsome with Allreduce_init"]
        assert log.count("Not arrived: rank 1.") == len(expected), log
    assert re.findall(r"mpicache\[0]: (.*) on COMM_WORLD has waited", log) == expected, log


@pytest.mark.parametrize("level", ["multiple", "funneled"])
def test_a_timeout_names_the_missing_rank_and_later_calls_fail_at_once(launch, level):
    script = """
        gpu, world = places.gpu(), MPI.COMM_WORLD
        calls = {
            "first": lambda each: each.Allreduce(MPI.IN_PLACE, array),
            "large": lambda each: each.Allreduce(MPI.IN_PLACE, array),
            "small": lambda each: each.Bcast(np.ones(1), 2),
            "barrier": lambda each: each.Barrier(),
            "request": lambda each: each.Iallreduce(MPI.IN_PLACE, array).Wait(),
        }
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            calls = {"large": calls["large"]}
        for name, call in calls.items():
            each, array = type(comm)(world.Dup()), gpu.put(np.ones(1 << 16))
            if name != "first":
                call(mpicache.wrap(each))
            before = gpu.get(array)
            if comm.rank == 2:
                world.Barrier()
            for attempt in "once", "again":
                try:
                    call(each)
                except mpicache.TimeoutError as error:
                    say(name, attempt, comm.rank, isinstance(error, TimeoutError), error)
            if comm.rank != 2:
                world.Barrier()
            world.Barrier()
            assert (gpu.get(array) == before).all(), "the late rank ran the call"
            each.Free()
        assert comm.allreduce(1) == 3
    """
    prelude = f"import mpi4py; mpi4py.rc.thread_level = '{level}'"
    lines = launch("-c", program(script, prelude), ranks=3, coll_mpicache_timeout=1).stdout.splitlines()
    assert len(lines) == 6 * (5 if level == "multiple" else 1), lines
    for line in lines:
        name, attempt, rank, builtin, message = line.split(" ", 4)
        assert builtin == "True" and ("cannot be used any more" in message) == (attempt == "again")
        assert "has waited 1 s" in message
        late_for_set_up = (name, rank) == ("first", "2")
        assert ("All ranks wait or have timed out" if late_for_set_up else "Not arrived: rank 2.") in message, line


@pytest.mark.parametrize(
    ("runner", "handling"), [([], "raise"), (["-m", "mpicache", "run"], "pass")], ids=["uncaught", "under run"]
)
def test_a_timeout_ends_the_job(launch, runner, handling):
    script = f"""
        comm.Bcast(np.ones(1))
        time.sleep(1000 * comm.rank)
        try:
            comm.Barrier()
        except TimeoutError:
            {handling}
    """
    result = launch(*runner, "-c", program(script), ranks=2, check=False, coll_mpicache_timeout=1)
    assert (
        result.returncode
        and "Barrier at <string>:11 on COMM_WORLD has waited 1 s. Not arrived: rank 1" in result.stderr
    )
    assert runner or "  Bcast of 8 bytes of float64, root 0 at <string>:8 on COMM_WORLD: " in result.stderr
    assert runner or "  Barrier at <string>:11 on COMM_WORLD: TimeoutError" in result.stderr


NEVER_ASKED = {
    "in Waitall": "MPI.Request.Waitall([comm.Irecv(np.ones(1), 1), request])",
    "in Recv": "comm.Recv(np.ones(1), 1)",
}


@pytest.mark.parametrize("name", NEVER_ASKED)
def test_a_timeout_is_logged_and_ends_a_job_that_waits_for_a_message_from_the_missing_rank(launch, name):
    script = f"""
        time.sleep(1000 * comm.rank)
        request = comm.Iallreduce(MPI.IN_PLACE, np.ones(4))
        {NEVER_ASKED[name]}
    """
    result = launch("-m", "mpicache", "run", "-c", program(script), ranks=2, check=False, coll_mpicache_timeout=1)
    assert result.returncode and "ending the job, because Iallreduce" in result.stderr
    assert re.search(r"\[0]: a request has failed: Iallreduce .* waited 1 s. Not arrived: rank 1", result.stderr)


@pytest.mark.parametrize("ask", ["request.Wait()", "MPI.Request.Waitall([request])", "comm.Barrier()"])
def test_a_program_that_has_caught_the_timeout_of_a_request_has_time_to_save_its_work(launch, ask):
    script = f"""
        time.sleep(1000 * comm.rank)
        request = comm.Iallreduce(MPI.IN_PLACE, np.ones(4))
        time.sleep(0.3)
        try:
            {ask}
        except (TimeoutError, MPI.Exception):
            time.sleep(2)
            say("saved")
    """
    result = launch("-m", "mpicache", "run", "-c", program(script), ranks=2, check=False, coll_mpicache_timeout=1)
    assert result.returncode and "saved" in result.stdout and "a request has failed" in result.stderr


def test_ctrl_c_on_one_rank_reaches_the_others_and_spares_its_memory(launch):
    script = """
        import weakref
        gpu = places.gpu()
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for make in lambda: gpu.put(np.ones(1 << 18)), lambda: np.ones(1 << 19):
            each, array = comm.Dup(), make()
            each.Allreduce(MPI.IN_PLACE, array)
            signal.setitimer(signal.ITIMER_REAL, 0.2) if comm.rank else comm.recv()
            for attempt in range(2):
                try:
                    each.Allreduce(MPI.IN_PLACE, array)
                except (KeyboardInterrupt, mpicache.Error) as error:
                    say(comm.rank, attempt, type(error).__name__, error)
            if comm.rank:
                kept, array = weakref.ref(array), None
                assert kept() is not None, "a late rank may still write to it"
                comm.send(None, 0)
            comm.Barrier()
            each.Free()
    """
    lines = sorted(launch("-c", program(script), ranks=2).stdout.splitlines())
    kinds = ["0 0 CollectiveError", "0 1 CollectiveError", "1 0 KeyboardInterrupt", "1 1 CollectiveError"]
    assert [" ".join(line.split()[:3]) for line in lines[::2]] == kinds and len(lines) == 8
    assert all("rank 1 left Allreduce of" in line for line in lines if "CollectiveError" in line)


@pytest.mark.parametrize("plane", ["auto", "mpi"], ids=["slots", "messages"])
def test_an_aborted_call_keeps_its_arrays_however_they_were_passed(launch, plane):
    script = """
        import contextlib, gc, weakref
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        def with_a_spec_that_is_reused(each, held):
            spec = [held.pop(), MPI.DOUBLE]
            try:
                each.Scan(MPI.IN_PLACE, spec)
            finally:
                spec.clear()
        calls = (
            with_a_spec_that_is_reused,
            lambda each, held: each.Scan(MPI.IN_PLACE, recvbuf=held.pop()),
            lambda each, held: each.Allreduce_many(held.pop() for _ in "1"),
            lambda each, held: each.Iallreduce(MPI.IN_PLACE, held.pop()).Wait(),
        )
        for call in calls:
            each, held = comm.Dup(), [np.ones(1 << 19)]
            kept = weakref.ref(held[0])
            if comm.rank:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                try:
                    call(each, held)
                except KeyboardInterrupt:
                    pass
                gc.collect()
                say(kept() is not None)
            comm.Barrier()
            # A request in shared memory outlives the interrupt, so Free would wait for its other end.
            if not comm.rank:
                with contextlib.suppress(mpicache.CollectiveError):
                    call(each, held)
            each.Free()
    """
    # Under a profiler a handler is not held back.
    prelude = "import sys; sys.setprofile(lambda *_: None); internals = __import__('internals')"
    prelude += "\ninternals.set_bound(internals.FOR_GOOD, 'nanoseconds before a thread takes a request', 900_000_000)"
    result = launch("-c", program(script, prelude), ranks=2, coll_mpicache_control_plane=plane)
    assert result.stdout.split() == ["True"] * 4


@pytest.mark.parametrize(
    "trouble", ["os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", "comm.Allreduce(np.ones(2), np.ones(3))"]
)
def test_ctrl_c_or_a_refused_small_call_ends_a_job_whose_other_ranks_wait_in_the_library(launch, trouble):
    script = f"""
        comm.Bcast(np.ones(1))
        if comm.rank:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            {trouble}
        comm.Allreduce(np.ones(2), np.ones(2))
    """
    result = launch("-c", program(script), ranks=2, check=False)
    assert result.returncode and ("KeyboardInterrupt" if "SIGINT" in trouble else "ValueError") in result.stderr


def test_the_last_calls_on_request_with_times_and_nvtx_ranges(launch, tmp_path):
    script = """
        from unittest import mock
        from internals import frontend
        gpu = places.gpu()
        nvtx = mock.Mock(wraps=frontend().nvtx() if places.REAL_GPU else None)
        frontend().nvtx = lambda: nvtx
        for _ in range(3):
            comm.Allreduce([np.ones(1), MPI.DOUBLE], [np.ones(1), MPI.DOUBLE])
        comm.Bcast(gpu.put(np.ones(1000, "f4")))
        time.sleep(0.5 * comm.rank)
        comm.Barrier()
        stats = mpicache.stats()
        assert stats["seconds"]["Bcast"].keys() == {"direct"} and stats["calls"]["Barrier"]["native"]["count"] == 1
        assert stats["waited_seconds"] >= stats["seconds"]["Barrier"]["native"] > 0
        pushed = [mock.call.RangePush(f"mpicache.{name}") for name in ["Allreduce"] * 3 + ["Bcast", "Barrier"]]
        assert nvtx.mock_calls[::2] == pushed and nvtx.mock_calls[1::2] == [mock.call.RangePop()] * 5
        if comm.rank:
            mpicache.print_last_calls(sys.stdout)
    """
    parameters = {"mpicache_nvtx": 1, "mpicache_stats_dir": tmp_path, "coll_mpicache_control_plane": "mpi"}
    assert launch("-c", program(script), ranks=2, **parameters).stdout.splitlines() == [
        "mpicache[1]: The last collectives here, the oldest first:",
        "  the set-up for Allreduce on COMM_WORLD: done",
        "  Allreduce of 8 bytes of float64, SUM on COMM_WORLD: native",
        "  Allreduce of 8 bytes on COMM_WORLD: native (2 times)",
        "  Bcast of 4000 bytes of float32, root 0 on COMM_WORLD: direct",
        "  Barrier on COMM_WORLD: native",
    ]


def test_the_wait_for_a_small_collective_counts_as_waiting_and_that_for_a_message_does_not(launch, tmp_path):
    script = """
        def counts(request, wait):
            before = mpicache.stats()["waited_seconds"]
            wait(request)
            return mpicache.stats()["waited_seconds"] > before
        persistent = comm.Allreduce_init(MPI.IN_PLACE, np.ones(1))
        for wait in lambda one: one.Wait(), lambda one: MPI.Request.Waitall([one]), lambda one: one.waitany([one]):
            assert counts(comm.Ibarrier(), wait) and counts(comm.Iallreduce(MPI.IN_PLACE, np.ones(1)), wait)
            assert counts(persistent.Start() or persistent, wait)
            assert not counts(comm.Isend(np.ones(1), 0) if comm.rank else comm.Irecv(np.ones(1), 1), wait)
        time.sleep(comm.rank)
        start, before = time.perf_counter(), mpicache.stats()["waited_seconds"]
        MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, np.ones(n)) for n in (1 << 19, 1)])
        assert mpicache.stats()["waited_seconds"] - before <= time.perf_counter() - start, "counted twice"
        say("ended")
    """
    assert launch("-c", program(script), ranks=2, mpicache_stats_dir=tmp_path).stdout.count("ended") == 2


HEALTHY = {
    "fatal errors during a long wait": """
        for each in MPI.COMM_WORLD, MPI.COMM_SELF:
            each.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        time.sleep(1.2 * comm.rank)
        comm.Barrier()
    """,
    "an error that a test runner has kept": """
        try:
            comm.Allreduce(np.ones(2), np.ones(3))
        except ValueError as error:
            sys.last_value = error.with_traceback(error.__traceback__.tb_next)
    """,
    "a Waitall in a finalizer that runs when modules are gone": """
        class Halo:
            def __del__(self, wait=MPI.Request.Waitall, requests=[comm.Ibarrier(), comm.isend(1, MPI.PROC_NULL)]):
                wait(requests)
        np.halo = Halo()
    """,
    "each kind of Wait, and a plain Idup, in such a finalizer": """
        requests = [comm.Allreduce_init(MPI.IN_PLACE, np.ones(1)), comm.Barrier_init()]
        MPI.Prequest.Startall(requests)
        requests += [comm.Ibarrier(), comm.Iallreduce(MPI.IN_PLACE, np.ones(1)), comm.Idup()[1]]
        class Halo:
            def __del__(self, requests=requests, plain=MPI.COMM_SELF):
                for request in requests:
                    request.Wait()
                plain.Idup()[1].Wait()
        np.halo = Halo()
    """,
    "a plain Barrier and reduction in such a finalizer": """
        comm.Iallreduce(MPI.IN_PLACE, np.ones(1)).Wait()
        class Halo:
            def __del__(self, plain=MPI.COMM_SELF):
                plain.Barrier(), plain.allreduce(1), plain.Dup().Free()
        np.halo = Halo()
    """,
    "a first collective in a finalizer at exit": """
        class Solver:
            def __del__(self, comm=comm):
                comm.Barrier()
        solver = Solver()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_watching_harms_no_healthy_job(launch, name):
    assert "Traceback" not in launch("-c", program(HEALTHY[name]), ranks=2, coll_mpicache_warn_after="300ms").stderr


def test_a_signal_that_the_program_catches_leaves_it_time_to_save_its_work(launch):
    script = """
        def preempt(*_):
            raise InterruptedError
        signal.signal(signal.SIGALRM, preempt)
        comm.Allreduce(MPI.IN_PLACE, array := np.ones(1 << 19))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            comm.Allreduce(MPI.IN_PLACE, array) if comm.rank else time.sleep(1000)
        except InterruptedError:
            time.sleep(0 if comm.rank else 1)
            say("saved")
    """
    assert launch("-m", "mpicache", "run", "-c", program(script), ranks=2).stdout.split() == ["saved"] * 2

"""As with mpi4py, a signal's handler runs when the call that it has interrupted is over."""

import textwrap

START = """
import os, signal, sys, time, numpy as np, places
from mpi4py import MPI
def preempt(*_):
    raise InterruptedError
signal.signal(signal.SIGALRM, preempt)
from mpicache import comm
gpu = places.gpu()
"""


def test_a_handler_that_raises_while_a_rank_waits_loses_nothing(launch):
    script = """
        def until(test):
            while not test():
                pass
        def exchange(array):
            comm.Send(np.full(len(array), 2, array.dtype), 0) if comm.rank else comm.Recv(array, 1)
        calls = [
            lambda array: comm.Allreduce(MPI.IN_PLACE, array),
            lambda array: comm.Allreduce(np.full(len(array), comm.rank + 1, array.dtype), array, MPI.MAX),
            lambda array: comm.Iallreduce(MPI.IN_PLACE, array).Wait(),
            lambda array: MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, array)]),
            lambda array: comm.Allreduce_many([array]),
            exchange,
        ]
        comm.Bcast(np.ones(1))
        for place, count in (places.HOST, 1), (gpu, 1), (gpu, 5000), (places.HOST, 300_000):
            for number, call in enumerate(calls):
                array = place.put(np.ones(count))
                MPI.COMM_WORLD.Barrier()
                try:
                    time.sleep(0.06) if comm.rank else signal.setitimer(signal.ITIMER_REAL, 0.03)
                    call(array)
                    comm.rank or time.sleep(10)
                except InterruptedError:
                    assert (place.get(array) == 2).all(), (count, number)
                else:
                    assert comm.rank
        assert sys.getprofile() is None
    """
    launch("-c", START + textwrap.dedent(script), ranks=2)


def test_a_call_that_waits_inside_the_library_loses_nothing_however_long_that_lasts(launch):
    script = """
        comm.Bcast(inbox := gpu.put(np.zeros(4)))
        try:
            if comm.rank:
                time.sleep(3.4)
                comm.Send(np.ones(4), 0)
            else:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                comm.Recv(inbox, 1)
        except InterruptedError:
            print(gpu.get(inbox))
    """
    assert launch("-c", START + textwrap.dedent(script), ranks=2).stdout == "[1. 1. 1. 1.]\n"


def test_no_handler_runs_in_the_middle_of_a_call_however_fast_signals_come(launch):
    script = """
        arrays = np.ones(300_000), gpu.put(np.ones(1000)), np.ones(1)
        depths = []
        def depth(number, frame):
            names = []
            while frame:
                # A signal may also come while an earlier one is being delivered.
                name = frame.f_globals["__name__"]
                names.append(name.startswith("mpicache") and not name.endswith(".signals"))
                frame = frame.f_back
            depths.append(sum(names))
        signal.signal(signal.SIGALRM, depth)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        while not comm.allreduce(len(depths) > 3000, MPI.LAND):
            # After an import, a lowercase call runs more of our code.
            sys.modules.pop("imported", None) or sys.modules.update(imported=os)
            for array in arrays:
                comm.Allreduce(MPI.IN_PLACE, array, MPI.MAX)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert max(depths) <= 1, "a handler ran in the middle of a call"
    """
    launch("-c", START + textwrap.dedent(script), ranks=2)


def test_the_program_sees_its_own_handlers(launch):
    script = """
        import asyncio, cProfile
        assert signal.getsignal(signal.SIGALRM) is preempt
        assert signal.signal(signal.SIGALRM, print) is preempt
        assert signal.signal(signal.SIGALRM, signal.SIG_IGN) is print
        assert signal.getsignal(signal.SIGALRM) is signal.SIG_IGN
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, (heard := asyncio.Event()).set)
            os.kill(os.getpid(), signal.SIGUSR1)
            await heard.wait()
        asyncio.run(main())
        signal.signal(signal.SIGALRM, lambda *_: None)
        with cProfile.Profile():
            before = sys.getprofile()
            time.sleep(0.1) if comm.rank else signal.setitimer(signal.ITIMER_REAL, 0.03)
            comm.Bcast(np.ones(1))
            assert sys.getprofile() is before
    """
    launch("-c", START + textwrap.dedent(script), ranks=2)


def test_a_signal_ends_a_wait_of_the_programs_own_and_in_the_end_one_of_ours(launch):
    script = """
        import threading
        def bounded(*_):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            try:
                threading.Event().wait()
            except InterruptedError:
                return {"ended": True}
        signal.signal(signal.SIGUSR1, bounded)
        signal.raise_signal(signal.SIGUSR1)
        class Slow:
            __getstate__ = bounded
        assert comm.bcast(Slow()).ended
        comm.Bcast(array := np.ones(300_000))
        comm.rank and comm.recv()
        request = comm.Iallreduce(MPI.IN_PLACE, array)
        if not comm.rank:
            time.sleep(0.05)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                request.Wait()
            except InterruptedError:
                comm.send(None, 1)
        assert request.Wait() and array[0] == 2
    """
    launch("-c", START + textwrap.dedent(script), ranks=2)

"""The differential test: seeded programs must behave on mpicache as they do on plain mpi4py.

`python -m tests.differential --help`, in the project's root, says how to run and replay them.

    generator.py    a seed becomes a program: Python source for each rank, in numbered steps
    program.py      the program, the generator's state, and the groups of steps that can be turned off
    collectives.py, messages.py, traffic.py, waits.py, communicators.py, mishaps.py    the grammar of steps
    rank.py         the script that each rank runs
    runtime.py      the functions that a step's source calls
    job.py          starts a job, and stops one that hangs
    compare.py      the verdict

No program can deadlock. Its steps have one order for all ranks, and each rank runs its share of them in that order.
All sides of a collective or a message start in the same step, and a request is waited for in a later one. So the
earliest step that is unfinished can always finish, provided that a rank which waits in one call lets its other
requests progress, as MPI requires.
"""

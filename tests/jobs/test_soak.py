"""The short form of tests/soak.py. Only the long one can see a leak of a few bytes a call."""

import re
import textwrap
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "soak.py"


def test_on_the_host(launch):
    assert launch(SCRIPT, "--calls", 1200, "--memory", "host", ranks=2).stdout.endswith("passed\n")


def test_on_the_gpu(launch):
    assert launch(SCRIPT, "--calls", 500, "--memory", "gpu", ranks=3).stdout.endswith("passed\n")


def test_leaks_are_noticed(launch):
    script = """
        import mmap, os, sys, threading, mpicache, soak
        step, leaked = soak.Soak.step, []
        def leaky_step(self):
            leaked.extend([b"x" * (300_000 + len(leaked)), [[] for _ in range(1000)], mmap.mmap(-1, 1)])
            leaked.extend([os.open(os.devnull, 0), mpicache.empty(1, "u1", "host")])
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            return step(self)
        soak.Soak.step = leaky_step
        sys.exit(soak.main())
    """
    result = launch("-c", textwrap.dedent(script), "--calls", 120, ranks=1, check=False)
    assert result.returncode == 1
    grown = set(re.findall(r"FAILED: rank 0: (.*) grew", result.stdout))
    assert grown >= {"RSS", "objects", "pools", "maps", "files", "threads"}, result.stdout + result.stderr

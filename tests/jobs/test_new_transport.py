"""A transport takes one new module and one line of registration, as docs/architecture.md says."""

import json
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRIPT = """
import json, numpy as np, mpicache
from mpi4py import MPI
from mpicache import comm

def array():
    return np.full(5000, comm.rank + 1.0)

blocking, requested, persistent, broadcast = array(), array(), array(), array()
comm.Allreduce(MPI.IN_PLACE, blocking)
comm.Iallreduce(array(), requested).Wait()
request = comm.Allreduce_init(MPI.IN_PLACE, persistent, MPI.MAX)
request.Start()
request.Wait()
comm.Bcast(broadcast)
assert [set(each) for each in (blocking, requested, persistent, broadcast)] == [{3}, {3}, {2}, {1}]
if comm.rank == 0:
    print(json.dumps(mpicache.stats()))
"""


@pytest.fixture
def tree(tmp_path):
    package = shutil.copytree(HERE.parents[1] / "mpicache", tmp_path / "tree/mpicache")
    shutil.copy(HERE / "toy_transport.py", package / "_transports/toy.py")
    registry = package / "_params/kinds.py"
    registry.write_text(registry.read_text().replace("\nTRANSPORTS = (", '\nTRANSPORTS = ("toy", '))
    return package.parent


def test_it_carries_every_form_of_its_kind_and_gives_its_reason_for_the_rest(launch, tree):
    stats = json.loads(launch("-c", SCRIPT, ranks=2, path=tree, coll_mpicache_transport="toy").stdout)
    taken = {method: list(transports) for method, transports in stats["calls"].items()}
    assert taken == {"Allreduce": ["toy"], "Iallreduce": ["toy"], "Allreduce_init": ["toy"], "Bcast": ["staged"]}
    assert {"method": "Bcast", "transport": "toy", "reason": "it does not carry Bcast", "count": 1} in stats[
        "fallbacks"
    ]
    assert "mpicache:transport:toy:available" in launch("-m", "mpicache", "info", "--parsable", path=tree).stdout


def test_with_no_row_in_the_order_it_takes_no_call_from_the_others(launch, tree):
    stats = json.loads(launch("-c", SCRIPT, ranks=2, path=tree, coll_mpicache_eager_limit=0).stdout)
    assert {name for transports in stats["calls"].values() for name in transports} <= {"native", "shared", "direct"}


def test_it_passes_the_conformance_suite_with_no_entry_there(launch, tree):
    suite = HERE.parent / "mpi/test_conformance.py"
    assert " passed" in launch("-m", "pytest", "--with-mpi", "-q", suite, "-k", "toy", ranks=2, path=tree).stdout

import json
import os

JOB = """
import os, time
import numpy as np
from mpi4py import MPI
from mpicache import comm

os.chdir("/")
x = np.ones(1 << 20, "f")
time.sleep(0.5 * comm.rank)
comm.Allreduce(x, x.copy())
comm.Bcast([x, 1, MPI.FLOAT.Create_vector(2, 1, 2).Commit()])
MPI.Finalize()
"""

REPORT = """
import sys
from mpicache._tools.cli import main

main(["report", "stats", "--html", "page.html"])
assert "mpi4py.MPI" not in sys.modules
"""

WORKERS = """
import multiprocessing, os, sys
import mpicache
from mpicache._diagnostics import statistics

mpicache.empty(1, memory="host")
if __name__ == "__main__":
    if not os.fork():
        statistics.save()
        sys.exit()
    os.wait()
    worker = multiprocessing.get_context("spawn").Process()
    worker.start()
    worker.join()
    assert not worker.exitcode and not os.listdir("stats") and "mpi4py.MPI" not in sys.modules
"""


def test_from_a_job_to_its_report(launch, tmp_path):
    parameters = {"mpicache_stats_dir": "stats", "mpicache_stats_summary": "on", "allocator_devicebucket_limit": "1M"}
    job = launch("-c", JOB, ranks=2, coll_mpicache_transport="shared", **parameters)
    assert job.stderr.count("Allreduce (shared): 1 call, 4 MiB") == 1
    files = {path.name: path.read_text() for path in (tmp_path / "stats").iterdir()}
    assert sorted(files) == ["rank-00000.json", "rank-00001.json"]
    text = launch("-c", REPORT, **parameters).stdout
    assert "The others waited for rank 1" in text
    assert "export MPICACHE_MCA_allocator_devicebucket_limit=2M" in text
    assert "export MPICACHE_MCA_coll_mpicache_transport=all" in text
    assert "Pool host over time" in (tmp_path / "page.html").read_text()
    assert files == {path.name: path.read_text() for path in (tmp_path / "stats").iterdir()}


def test_the_folder_in_a_file_may_name_variables(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_NUMBER", "7")
    (tmp_path / "job.conf").write_text('export MPICACHE_MCA_mpicache_stats_dir="stats/$JOB_NUMBER"')
    launch("-c", "import mpicache; mpicache.empty(1, memory='host')", mpicache_param_files="job.conf")
    assert os.listdir(tmp_path / "stats/7") == ["rank-00000.json"]


def test_only_the_rank_itself_writes(launch, tmp_path):
    (tmp_path / "program.py").write_text(WORKERS)
    result = launch("program.py", mpicache_stats_dir="stats", mpicache_stats_summary="on")
    assert result.stderr.count("pool host") == 1
    assert json.loads((tmp_path / "stats/rank-00000.json").read_text())["finished"]


def test_importing_reads_no_parameter_and_hides_no_builtin(launch, tmp_path):
    script = (
        "import builtins, os, mpicache\n"
        "assert not set(mpicache.__all__) & set(vars(builtins))\n"
        "from mpicache import cached, empty, empty_cache, stats, to_managed, workspace\n"
        "os.environ['MPICACHE_MCA_mpicache_stats_dir'] = 'late'\n"
        "empty(1, memory='host')"
    )
    launch("-c", script)
    assert json.loads((tmp_path / "late/rank-00000.json").read_text())["pools"]["host"]["misses"] == 1

"""mpicache tune, and jobs that load its file."""

import re

import pytest

from mpicache._params.registry import BY_KEY
from mpicache._tools.tune import output

TUNE = ("-m", "mpicache", "tune", "--max-size", "64K", "--seconds", "60")
SHOW = "import mpicache, internals; mpicache.wrap(mpicache.comm); print(internals.parameter('tuned_for'))"


def test_it_writes_a_file_that_knows_its_layout(launch, tmp_path):
    printed = launch(*TUNE, ranks=2, coll_mpicache_host_segment_size="1M").stdout
    assert re.search(r"\[\d+/\d+, +\d+ s\] coll_mpicache_host_shared_threshold: auto -> ", printed)
    assert "coll_mpicache_host_segment_size is left as the environment has it" in printed
    assert re.search(r"before \(us\) +after \(us\)(.|\n)*\nhost +64K +[\d.,]+ \w+ +[\d.,]+ \w+\n", printed)
    assert "\ncoll_mpicache_host_shared_threshold = " in (tmp_path / "mpicache-tuned.conf").read_text()

    same = launch("-c", SHOW, ranks=2, mpicache_param_files="mpicache-tuned.conf")
    assert ("1 node of 2 ranks" in same.stdout, same.stderr) == (True, "")
    other = launch("-c", SHOW, ranks=2, mpicache_param_files="mpicache-tuned.conf", coll_mpicache_node_size=1)
    assert len(re.findall(r"tuned for '1 node of 2 ranks.*line 4.*'2 nodes of 1 rank", other.stderr)) == 1


def test_it_keeps_to_its_time_and_replaces_its_own_file(launch, tmp_path):
    earlier = output.text("an earlier layout", [output.Line(BY_KEY["host_segment_size"], "512K", "2M", [])])
    (path := tmp_path / "mpicache-tuned.conf").write_text(earlier)
    assert "there is no time" in launch(*TUNE[:3], "--seconds", "0.001", ranks=2, mpicache_param_files=path.name).stdout
    assert "1 node of 2 ranks" in path.read_text()
    assert "\ncoll_mpicache_host_segment_size = 512K\n" in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "ranks", "words"), [(("--output", "mine.conf"), 2, "mine.conf"), ((), 0, "mpirun")]
)
def test_it_refuses_before_it_measures(launch, tmp_path, arguments, ranks, words):
    (path := tmp_path / "mine.conf").write_text("mpicache_verbose = 1")
    result = launch(*TUNE, *arguments, ranks=ranks, check=False)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert re.search(f"TuneError: .*{words}", result.stderr)
    assert path.read_text() == "mpicache_verbose = 1"

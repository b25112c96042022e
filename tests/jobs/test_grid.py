"""The choice of transport over a grid of calls. tests/grid.py says how to record it anew."""

from pathlib import Path

import pytest

import places

HERE = Path(__file__).parent


@pytest.mark.skipif(places.REAL_GPU, reason="was recorded on the fake GPU, which has a GPU for each rank")
def test_each_call_takes_the_recorded_transports_and_fallbacks(launch):
    output = launch(HERE.parent / "grid.py", "--brief", ranks=3, coll_mpicache_control_plane="mpi").stdout
    assert output.split("\n\n") == (HERE / "grid.txt").read_text().split("\n\n")

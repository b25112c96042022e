import json
import logging
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpicache
from mpicache._device import HOST
from mpicache._diagnostics import counters, traffic, wording
from mpicache._diagnostics.statistics import Recorder
from mpicache._memory import figures, history, pools
from mpicache._params import Settings
from mpicache._tools.report.load import load

KIB = 1024


def use(*sizes):
    for nbytes in sizes:
        mpicache.empty(nbytes, "u1", memory="host")


def recorder_in(folder):
    return Recorder(Settings(stats_dir=str(folder)), figures.collect, history.now)


def test_the_released_keys_keep_their_shapes(configure):
    use(5000)
    stats = mpicache.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert (stats["version"], stats["waited_seconds"], stats["traffic"], stats["used_gpu"]) == (1, None, None, None)
    assert stats["pools"]["host"] == {
        **{"hits": 0, "misses": 1, "evictions": 0, "spills": 0},
        **{"live_bytes": 0, "cached_bytes": 5 * KIB, "peak_bytes": 5 * KIB},
    }


def test_buckets_count_by_size_class_and_lump_what_is_oversize(configure):
    configure(max_cache_size=16 * KIB, max_idle_size=10 * KIB)
    use(5000, 5100, 8 * KIB, 12 * KIB, *range(20_000, 20_050))
    columns = ("hits", "misses", "evictions", "overflows", "requested_bytes", "block_bytes", "peak_blocks")
    assert {name: [each[key] for key in columns] for name, each in mpicache.stats()["buckets"]["host"].items()} == {
        "5120": [1, 1, 1, 1, 10_100, 5120, 1],
        "8192": [0, 1, 0, 0, 8192, 8192, 1],
        "12288": [0, 1, 0, 1, 12288, 12288, 1],
        "oversize": [0, 50, 0, 50, sum(range(20_000, 20_050)), 20_049, 1],
    }


def test_the_refusal_that_needed_most_room_is_recorded(configure, monkeypatch):
    monkeypatch.setattr(counters, "_refusals", {})
    configure(limit=16 * KIB)
    cache = pools.default().of(HOST.memory)
    block = cache.allocate(8 * KIB)
    for nbytes, insist in ((12 * KIB, True), (32 * KIB, True), (16 * KIB, True), (64 * KIB, False)):
        with pytest.raises(mpicache.OutOfMemoryError):
            cache.allocate(nbytes, insist=insist)
    cache.free(block)
    assert mpicache.stats()["refusals"] == [
        {"pool": "host", "requested_bytes": 32 * KIB, "live_bytes": 8 * KIB, "limit_bytes": 16 * KIB}
    ]


def test_history_follows_buckets_arenas_and_memory_outside_the_limit(configure):
    use(4 * KIB)
    spare = pools.default().unlimited(HOST.memory)
    spare.free(spare.allocate(4 * KIB))
    mpicache.workspace(memory="host").empty(2 << 20, "u1")
    mpicache.empty_cache()
    stats = mpicache.stats()
    times, held = zip(*stats["history"]["host"], strict=True)
    assert (held[:3], held[-1]) == ((4 * KIB, 8 * KIB, 8 * KIB + (2 << 20)), 0)
    assert list(times) == sorted(times)
    assert stats["buckets"]["host"]["4096"]["block_bytes"] == 4096


@settings(max_examples=10)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 1e-6, 100]))
def test_history_stays_short_and_keeps_its_peak_and_its_end(random, pace):
    points, log = [], history.History()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "now", lambda: points[-1][0])
        for step in range(3000):
            points.append((step * pace, random.randrange(1 << 40)))
            log.record(points[-1][1])
            assert len(log.points) <= history.MAX_POINTS
    assert {points[0], max(points, key=lambda point: point[1]), points[-1]} <= set(log.points) <= set(points)
    assert len(history.together([log, log])) <= history.MAX_POINTS


def test_waiting_leaves_out_the_ranks_own_kernels(configure, monkeypatch):
    configure(stats_summary=True)
    monkeypatch.setattr(counters.clocks, "collectives", 5.0)
    monkeypatch.setattr(counters.clocks, "own_kernels", 2.0)
    assert mpicache.stats()["waited_seconds"] == 3.0


def test_traffic_has_windows_and_leaves_out_files_local_calls_and_stages():
    methods = ("Win.Put", "File.Write_at", "Datatype.Pack", "Op.Reduce_local", "Allreduce within a node")
    calls = {method: {"native": {"count": 1, "bytes": 1}, "staged": {"count": 1, "bytes": 10}} for method in methods}
    assert traffic.divide(calls) == {"device_bytes": 10, "host_bytes": 1, "pickled_bytes": 0}


def test_another_thread_saves_while_the_cache_is_locked(configure, tmp_path):
    use(4 * KIB)
    saver = threading.Thread(target=recorder_in(tmp_path).write, args=[False])
    pools.default().of(HOST.memory).ledger.guard.run(lambda: (saver.start(), saver.join(20)))
    assert not saver.is_alive()
    (path,) = tmp_path.iterdir()
    rank = load(path)
    assert (rank.finished, rank.pools["host"].peak_bytes) == (False, 4 * KIB)


@pytest.mark.parametrize("name", ["file/below", "nul\0"])
def test_a_bad_folder_gives_one_early_warning(configure, tmp_path, caplog, name):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING, "mpicache"):
        recorder = recorder_in(f"{tmp_path}/{name}")
        assert "cannot write statistics to mpicache_stats_dir" in caplog.text
        recorder.finish()
    assert len(caplog.records) == 1


def test_figures_in_words():
    assert list(map(wording.size, (0, 1023, 1536, 5 << 30))) == ["0 B", "1,023 B", "1.5 KiB", "5 GiB"]
    assert list(map(wording.duration, (0, 2.5e-6, 0.25, 90, 5400))) == ["0 s", "2.5 us", "250 ms", "90 s", "1.5 h"]
    assert list(map(wording.percent, (0, 0.001, 0.5, 0.999, 1))) == ["0%", "<1%", "50%", ">99%", "100%"]

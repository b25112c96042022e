import argparse
import codecs
import contextlib
import html.parser
import io
import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpicache
from mpicache._diagnostics import counters, staging
from mpicache._diagnostics.statistics import Recorder
from mpicache._memory import figures, history
from mpicache._params import PARAMETERS
from mpicache._params.sources import resolve
from mpicache._tools import report as tool
from mpicache._tools.report.load import MAX_MIB, Refusal, load

RANK = Path(__file__).with_name("stats-v1-rank.json")
PLAIN = Path(__file__).with_name("stats-v1-plain.json")
TEXT = RANK.read_text()
MIB = 1 << 20


def report(*paths, page=None):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert tool.run(argparse.Namespace(paths=list(paths), html=page)) == 0
    return re.sub(" +", " ", output.getvalue())


def write(folder, *changes, **common):
    """A job with one rank for each dict of changes."""
    for rank, change in enumerate(changes):
        document = {**json.loads(TEXT), "rank": rank, "size": len(changes), **common, **change}
        (folder / f"rank-{rank:05}.json").write_text(json.dumps(document))
    return folder


def advice(text):
    return dict(re.findall(r"export (MPICACHE_MCA_\w+)=(\S+)", text))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_a_ranks_file_of_version_1():
    text = report(RANK)
    assert "2 ranks on 1 host, 423 ms\nNo file for rank 0 of 2." in text
    assert "Allreduce shared 3 4 MiB 4.13 ms 12.4 ms >99%" in text
    assert "host 1 MiB 3 67% 1 0 0%" in text
    assert "the late rank cannot be named" in text


def test_plain_stats_of_the_first_release(tmp_path):
    text = report(PLAIN, page=tmp_path / "page.html")
    assert "Allreduce shared 3 4 MiB - - -" in text
    assert "Allreduce shared 3 rank 0 rank 0: segments shrink" in text
    assert advice(text) == {"MPICACHE_MCA_allocator_devicebucket_limit": "2M"}
    assert "segments shrink" in Page(tmp_path / "page.html").text


@pytest.mark.parametrize("file", [RANK, PLAIN])
def test_a_file_without_refusals_gets_them_from_its_reasons(file):
    assert load(file).refusals == [Refusal(2 * MIB, 0, MIB, method="Allreduce")]
    assert "# Allreduce wanted 2 MiB of scratch with 0 B in use, and the limit is 1 MiB.\n" in report(file)


def test_a_file_with_refusals_is_advised_from_them_alone(tmp_path):
    assert not advice(report(write(tmp_path, {"refusals": []})))
    refusal = {"pool": "pinned", "requested_bytes": 4 * MIB, "live_bytes": MIB, "limit_bytes": 2 * MIB}
    text = report(write(tmp_path, {"refusals": [refusal]}))
    assert "# Pool pinned wanted 4 MiB with 1 MiB in use, and the limit is 2 MiB.\n" in text
    assert advice(text) == {"MPICACHE_MCA_allocator_devicebucket_limit": "5M"}


def test_the_stored_reason_for_no_allowed_transport_is_known(tmp_path):
    reason = "no transport in coll_mpicache_transport can carry this call, so it is staged"
    fallback = {"method": "Bcast", "transport": "shared", "reason": reason, "count": 2}
    assert advice(report(write(tmp_path, {"fallbacks": [fallback]}))) == {"MPICACHE_MCA_coll_mpicache_transport": "all"}


def findings(folder, *changes, **common):
    """The text of "What would help" for a job of 10 s that needs no change of parameter."""
    healthy = {"duration": 10, "fallbacks": [], "refusals": [], "calls": {}, "seconds": {}}
    text = report(write(folder, *changes or [{}, {}], **healthy | common), page=folder / "page.html")
    found = " ".join(text.partition("What would help")[2].partition("\n\n")[0].split())
    assert found.replace("* ", "") in Page(folder / "page.html").text
    return "" if found == "The figures call for no change." else found


def traffic(device=0, host=0, pickled=0, used_gpu=True, **more):
    sizes = {"device_bytes": device, "host_bytes": host, "pickled_bytes": pickled}
    return {"traffic": sizes, "used_gpu": used_gpu, **more}


def calls(method, transport, count, nbytes, seconds=0):
    tallies = {method: {transport: {"count": count, "bytes": nbytes}}}
    return {"calls": tallies, "seconds": {method: {transport: seconds}} if seconds else {}}


def pickled(method, count, nbytes, seconds, pickling):
    return {**calls(method, "native", count, nbytes, seconds), "pickling_seconds": {method: pickling}}


def staged(reason, count=100, nbytes=100 * MIB, seconds=1, method="Isend"):
    fallback = {"method": method, "transport": "direct", "reason": reason, "count": count}
    return {**calls(method, "staged", count, nbytes, seconds), "fallbacks": [fallback]}


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        (traffic(host=50 * MIB), "The job used a GPU but passed no device array to mpicache, and 100 MiB as host arr"),
        (traffic(512, pickled=50 * MIB), "only 1 KiB of device arrays to mpicache, and 100 MiB as pickles. If that"),
        (traffic(host=8, libraries=["pylops-mpi"]), "(PYLOPS_MPI_CUDA_AWARE=1). Start the program with mpicache run"),
        (traffic(libraries=["quatrex"]), "Set that, and start the program with mpicache run."),
        (traffic(libraries=["mpi4jax", "from a later release"]), "to mpicache. mpi4jax calls MPI from C"),
        (pickled("bcast", 100, 4000 * MIB, 5, 4), "with 7.81 GiB, took 50% of the run (5 s a rank)"),
        (pickled("gather", 100, 4000 * MIB, 5, 4), "use Gatherv for gather."),
        (pickled("allreduce", 1_000_000, 0, 5, 5), "use Allreduce for allreduce."),
        (staged(staging.NOT_SET_UP), "200 of 200 sends and receives of device arrays, with 200 MiB, were staged"),
        (staged(staging.NOT_AWAITED, 5000, 5000), "came for it in time. Post the receives first"),
        (staged(staging.SENT_BY_MPI, method="Irecv", seconds=0), "Send a device array."),
    ],
)
def test_a_finding_has_its_figures_and_its_remedy(tmp_path, figures, expected):
    assert expected in findings(tmp_path, **figures)


QUIET = {
    "no GPU": traffic(host=900 * MIB, used_gpu=False, libraries=["pylops-mpi", "mpi4jax"]),
    "only scalars": traffic(host=8000),
    "little for so long a run": traffic(host=20 * MIB, duration=3600),
    "device arrays too": traffic(20 * MIB, 900 * MIB, libraries=["pylops-mpi"]),
    "little of either": traffic(8, 4 * MIB),
    "an older file": calls("Allreduce", "native", 100, 900 * MIB, 9),
    "an idle worker": pickled("recv", 1000, MIB, 9, 0.01),
    "an older file's lowercase calls": calls("bcast", "native", 100, 0, 9),
    "a short job": {**pickled("bcast", 1, 90 * MIB, 0.05, 0.05), "duration": 0.06},
    "several nodes": staged("the other rank is on another node"),
    "few messages": staged(staging.NOT_AWAITED, 20, MIB),
    "staging that took no time": staged(staging.NOT_AWAITED, seconds=0.01),
    "files": calls("File.Write_at", "staged", 100, 9000 * MIB, 9),
    "windows": calls("Win.Put", "staged", 100_000, 9000 * MIB),
}


@pytest.mark.parametrize("job", QUIET)
def test_a_healthy_job_has_no_finding(tmp_path, job):
    assert not findings(tmp_path, **QUIET[job])


def test_a_finding_names_the_ranks_that_it_is_about(tmp_path):
    assert not findings(tmp_path, traffic(host=900 * MIB))
    assert not findings(tmp_path, traffic(host=900 * MIB), traffic(900 * MIB))
    assert "Rank 1 used a GPU" in findings(tmp_path, traffic(host=MIB, used_gpu=False), traffic(host=900 * MIB))


def test_a_receiver_is_not_blamed_for_what_its_sender_staged(tmp_path):
    receiver = staged(staging.SENT_BY_MPI, method="Irecv")
    assert "Post the receives first" in findings(tmp_path, staged(staging.NOT_AWAITED), receiver)
    assert not findings(tmp_path, staged("the other rank is on another node"), receiver)


def test_staged_messages_are_listed_apart_from_other_fallbacks(tmp_path):
    text = report(write(tmp_path, staged(staging.IRREGULAR, 3, 300), staged("new", 2, 200)), page=tmp_path / "p.html")
    assert "5 of 5 sends and receives of device arrays, with 500 B, went through the host." in text
    assert "Isend 3 (1) rank 0 its datatype is irregular\n Isend 2 - rank 1 new\n (1) Use a vector" in text
    assert "Fallbacks\n No others." in text
    assert "(1) Use a vector" in Page(tmp_path / "p.html").text


def test_files_windows_and_local_calls_have_a_table_of_their_own(tmp_path):
    ranks = [
        calls("File.Write_at", "staged", 2, 8 * MIB, 2),
        calls("Win.Put", "native", 3, 3),
        calls("Op.Reduce_local", "direct", 1, 8),
    ]
    text = report(write(tmp_path, *ranks, fallbacks=[]))
    assert "Calls\n None." in text and "Staged messages" not in text
    assert "File.Write_at device staged 2 8 MiB 2 s 4 MiB/s\n Op.Reduce_local device direct 1 8 B - -\n" in text
    assert "Win.Put host native 3 3 B - -\n" in text


def test_plain_stats_are_numbered_by_name(tmp_path):
    (tmp_path / "9.json").write_text(PLAIN.read_text())
    (tmp_path / "10.json").write_text(PLAIN.read_text().replace('"peak_bytes": 1048576', '"peak_bytes": 2097152'))
    assert "host 2 MiB 1 6" in report(tmp_path)


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ([9, 9, 1, 8], "waited for rank 2, which spent 1 s in collectives where they typically spent 9 s"),
        ([9, 1.1, 1, 8, 9], "waited for ranks 1-2"),
        ([9, 8.5, 8, 9], "No rank stands out"),
        ([0.3, 0.01], "No rank stands out"),
        ([3], "waits for no other"),
    ],
)
def test_a_late_rank_is_named_only_when_it_stands_out(tmp_path, waits, expected):
    assert expected in report(write(tmp_path, *({"waited_seconds": each} for each in waits), duration=20))


@pytest.mark.parametrize("older", [{"size": 3}, {"job": "another"}, {"started": 1000.0}])
def test_an_earlier_job_is_left_out(tmp_path, older):
    text = report(write(tmp_path, {}, {"started": json.loads(TEXT)["started"] - 1, **older}))
    assert f"from an earlier job: {tmp_path}/rank-00001.json" in text
    assert "No file for rank 1 of 2" in text
    assert "Allreduce shared 3 4 MiB" in text


def test_a_file_named_twice_counts_once(tmp_path):
    assert report(write(tmp_path, {}), tmp_path / "rank-00000.json") == report(tmp_path)


def test_hundreds_of_ranks_stay_readable(tmp_path):
    ranks = [{"waited_seconds": 1 if rank == 77 else 9, "last_calls": ["a", f"call {rank}"]} for rank in range(300)]
    text = report(write(tmp_path, *ranks), page=tmp_path / "page.html")
    assert "waited for rank 77" in text and len(text.splitlines()) < 60
    assert (tmp_path / "page.html").stat().st_size < 100_000
    for rank in range(1, 300, 2):
        (tmp_path / f"rank-{rank:05}.json").unlink()
    assert "No file for ranks 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23 and 138 more of 300" in report(tmp_path)


def test_users_text_stays_text(tmp_path):
    odd = '"></style></pre><script src=x>\x1b[2J\n\x9b\u202e\ud800&amp;'
    document = TEXT.replace('"s"', '"node1"').replace("Bcast of", 'node1", "node1')
    for word in ("node1", "Allreduce", "shared", "segments"):
        document = document.replace(word, json.dumps(odd)[1:-1])
    document = document.replace('"host": {', f"{json.dumps(odd)}: {{").replace('"host": [', f"{json.dumps(odd)}: [")
    (tmp_path / "rank-<script>\x1b.json").write_text(TEXT.replace('"size": 2', '"size": 3').replace("179824", "1"))
    (tmp_path / "rank-1.json").write_text(document)
    assert report(tmp_path, page=tmp_path / "page.html").replace("\n", "").isprintable()
    page = Page(tmp_path / "page.html")
    assert "svg" in page.names and not page.names & {"script", "src", "href", "link"}
    assert r'"></style></pre><script src=x>\x1b[2J\n\x9b\u202e\ud800&amp;' in page.text


@pytest.mark.parametrize(
    ("changes", "sizes", "expected"),
    [
        ({}, [MIB, 2 * MIB], []),
        ({"max_idle_size": 2 * MIB}, [MIB, 2 * MIB], ["max_idle_size"]),
        ({"max_idle_size": 2 * MIB, "limit": 2 * MIB}, [MIB, 2 * MIB], []),
        ({"max_cache_size": MIB}, [3 * MIB + 1], ["max_cache_size"]),
        ({"max_cache_size": MIB, "max_idle_size": MIB}, [3 * MIB + 1], ["max_cache_size", "max_idle_size"]),
        ({"divisions": 1}, [33 * MIB], ["divisions"]),
    ],
)
def test_advice_is_accepted_and_cures_what_it_names(configure, monkeypatch, tmp_path, changes, sizes, expected):
    def run(environ):
        settings = resolve({**environ, "MPICACHE_MCA_mpicache_param_files": os.devnull}).settings
        configure(**vars(settings))
        for nbytes in sizes * 10:
            mpicache.empty(nbytes, "u1", memory="host")
        Recorder(settings, figures.collect, history.now).finish()
        mpicache.empty_cache()
        return advice(report(tmp_path))

    monkeypatch.setattr(counters, "fallbacks", list)
    monkeypatch.setattr(counters, "_refusals", {})
    names = {parameter.key: f"MPICACHE_MCA_{parameter.name}" for parameter in PARAMETERS}
    environ = {names[key]: str(value) for key, value in {**changes, "stats_dir": tmp_path}.items()}
    advised = run(environ)
    assert sorted(advised) == [names[key] for key in expected]
    assert not run({**environ, **advised})


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace('"hits"', '"Hits"').replace('"buckets"', '"BUCKETS"').encode(),
        TEXT.replace('"misses": 1', '"misses": 1.0, "added later": []').encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "saved.json").write_bytes(data)
    assert load(tmp_path / "saved.json") == load(RANK)


BAD = {
    "line 1, column 1: not JSON": "",
    "line 3, column 2: not JSON": TEXT.replace('"rank"', "'rank'").replace("\n", "\r"),
    "line 6, column 12: not JSON: the text is not UTF-8": TEXT.replace('"node1"', '"n\xf6de"'),
    "nested too deeply": "[" * 200_000,
    "neither a file from": '{"format": "mpicache-bench", "version": 1}',
    "of version 2, and this mpicache reads version 1": TEXT.replace('"version": 1', '"version": 2'),
    "pools.host.hits is NaN": TEXT.replace('"hits": 2', '"hits": NaN'),
    "pools.host.hits is Infinity": TEXT.replace('"hits": 2', f'"hits": {"9" * 5000}'),
    "pools.host.hits is missing": TEXT.replace('"hits"', '"hit"'),
    "rank 2 is not in a job of size 2": TEXT.replace('"rank": 1', '"rank": 2'),
    "too large, at over 16 MiB": " " * (MAX_MIB * MIB + 1),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause].encode("latin-1"))
    with pytest.raises(mpicache.Error, match=rf"bad\.json.*{cause}"):
        report(tmp_path)


def test_paths_that_cannot_serve(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (("pipe", "not a regular"), ("/dev/zero", "not a regular"), ("no", "No such"), ("", "no .json")):
        with pytest.raises(mpicache.Error, match=cause):
            report(tmp_path / path)
    for page, cause in (("no/page.html", "cannot write"), ("rank-00000.json", "would replace")):
        with pytest.raises(mpicache.Error, match=cause):
            report(RANK, page=tmp_path / page)


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from slots(child)


ODD_VALUES = [0, 0, 1, 1 << 79, 5e-324, 1e23, -1, float("nan"), None, True, "", "\x1b", "9" * 99, [], {}, [[]]]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 999), st.sampled_from(ODD_VALUES)), min_size=1, max_size=3))
def test_any_values_give_a_report_or_an_error(tmp_path_factory, changes):
    folder, document = tmp_path_factory.getbasetemp() / "odd", json.loads(TEXT)
    document |= traffic(host=90 * MIB, libraries=["Heat"], pickling_seconds={"bcast": 1})
    for more in (
        staged(staging.COMPETING),
        calls("bcast", "native", 9, 900 * MIB, 1),
        calls("File.Read", "staged", 1, 9, 1),
    ):
        document["fallbacks"] += more.get("fallbacks", [])
        for key in "calls", "seconds":
            document[key] |= more[key]
    folder.mkdir(exist_ok=True)
    found = list(slots(document))
    for index, value in changes:
        node, key = found[index % len(found)]
        node[key] = value
    try:
        text = report(write(folder, {}, document), page=folder / "page.html")
    except mpicache.Error as error:
        assert "rank-00001.json" in str(error)
    else:
        assert text.replace("\n", "").isprintable()
        assert resolve({**advice(text), "MPICACHE_MCA_mpicache_param_files": os.devnull}).warnings == ()

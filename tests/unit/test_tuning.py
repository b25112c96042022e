"""How the tuner turns times into values, and the file that it writes."""

from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpicache
from mpicache._params import Settings
from mpicache._params.registry import BY_KEY
from mpicache._params.sources import resolve
from mpicache._tools.tune import knobs, output, session

SIZES = [1 << shift for shift in range(10, 26, 2)]
TIMES = st.fixed_dictionaries(dict.fromkeys(SIZES, st.floats(1, 1e6)))


def loaded(path):
    return resolve({"MPICACHE_MCA_mpicache_param_files": str(path)})


@pytest.mark.parametrize("crossing", [*SIZES, knobs.NEVER])
def test_a_threshold_is_where_the_other_way_starts_to_win(crossing):
    above = {size: 1 if size >= crossing else 4 for size in SIZES}
    assert knobs.threshold(dict.fromkeys(SIZES, 2), above, 1 << 16) == crossing


@given(TIMES, st.fixed_dictionaries(dict.fromkeys(SIZES, st.floats(0.92, 1.09))), st.integers(0, 1 << 26))
def test_noise_moves_no_threshold(below, noise, current):
    assert knobs.threshold(below, {size: below[size] * noise[size] for size in SIZES}, current) == current


@given(st.builds(knobs.Layout, *[st.booleans()] * 5))
def test_every_knob_can_be_set_and_shown(layout):
    for knob in knobs.knobs(layout, Settings()):
        kind = BY_KEY[knob.key].kind
        assert layout.gpus or knob.memories == ("host",)
        assert set(knob.held) <= set(BY_KEY)
        assert all(kind.parse(kind.show(value)) == value for value in knob.candidates or (0, knobs.NEVER))


def test_what_is_written_loads(tmp_path):
    lines = [output.Line(BY_KEY["segment_size"], "64M", "256M", ["figures"])]
    path = tmp_path / "a.conf"
    assert output.write(path, output.text("2 nodes; 8 GPU #1", lines)) is None
    resolved = loaded(path)
    assert (resolved.settings, resolved.warnings) == (
        Settings(param_files=(str(path),), segment_size=64 << 20, tuned_for="2 nodes; 8 GPU #1"),
        (),
    )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("edit", ["before", "after", "inside"])
def test_a_file_that_was_edited_is_not_replaced(tmp_path, edit):
    path, text, line = tmp_path / "a.conf", output.text("a layout", []), "coll_mpicache_reproducible = true\n"
    path.write_text(text)
    assert output.problem_with(path) is None
    path.write_text({"before": line + text, "after": text + line, "inside": text.replace("a layout", "any")}[edit])
    assert "not as mpicache tune wrote it" in output.problem_with(path)
    assert text in output.write(path, text)
    assert path.read_text() != text


def scripted(runs, **settings):
    """A session whose measurements are those given, one after another."""
    tuner = session._Session.__new__(session._Session)
    tuner._settings, tuner._sizes, tuner._times = Settings(**settings), SIZES, mock.Mock(side_effect=runs)
    return tuner


@pytest.mark.parametrize(("again", "chosen"), [(5.1, 2), (9.9, 1)])
def test_a_winner_must_beat_the_current_value_again_but_not_its_rivals(again, chosen):
    tuner = scripted([{1: time} for time in (10, 5, 5.05, 10, again)], segment_size=1)
    assert tuner._choose(knobs.Knob("segment_size", "Allreduce", ("host",), {}, [2, 3]))[0] == chosen


@pytest.mark.parametrize(("first", "second", "chosen"), [(5, 6, 5), (7, 6, 6), (0, 1, 1), (6, 1, 3), (6, 3, 3)])
def test_a_threshold_moves_as_far_as_both_measurements_take_it(first, second, chosen):
    sides = [{size: 1 if size >= SIZES[crossing] else 4 for size in SIZES} for crossing in (first, second)]
    tuner = scripted([each for side in sides for each in (dict.fromkeys(SIZES, 2), side)], nccl_threshold=SIZES[3])
    assert tuner._find_threshold(knobs.Knob("nccl_threshold", "Allreduce", ("host",), {}))[0] == SIZES[chosen]


@pytest.mark.parametrize("name", ["no/folder.conf", "a,b.conf", ".", "dangling"])
def test_a_path_that_could_not_be_written_or_loaded(tmp_path, name):
    (tmp_path / "dangling").symlink_to("no/folder.conf")
    assert "cannot write" in output.problem_with(tmp_path / name)


def test_version_1_loads():
    resolved = loaded(Path(__file__).with_name("tuned-v1.conf"))
    given = [source for source in resolved.sources.values() if source.group == "file"]
    assert (len(given), resolved.warnings) == (9, ())


@pytest.mark.parametrize("version", ["2", "one", ""])
def test_another_version_is_refused(tmp_path, version):
    (path := tmp_path / "a.conf").write_text(f"\nMPICACHE_FILE_VERSION = {version}\n")
    with pytest.raises(mpicache.ParameterError, match=r"line 2: the file is of version .* Upgrade"):
        loaded(path)

import codecs
import dataclasses
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpicache import ParameterError
from mpicache._params import PARAMETERS, Settings, kinds
from mpicache._params.sources import resolve
from mpicache._tools.info import reference_table

SIZE = "allocator_devicebucket_max_cache_size"


@pytest.fixture(autouse=True, scope="module")
def _no_file_at_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


def value(name, text):
    (key,) = (parameter.key for parameter in PARAMETERS if parameter.name == name)
    return getattr(resolve({f"MPICACHE_MCA_{name}": text}).settings, key)


def from_file(folder, data):
    path = folder / "params.conf"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return resolve({"MPICACHE_MCA_mpicache_param_files": str(path)})


@pytest.mark.parametrize(
    "text",
    ["4096", "4k", "4K", "4 KiB", "4kb", "4Ki", "0x1000", "0X1000", "4096 B", " 4K ", '"4K"', "'4K' # why", "4K\r"],
)
def test_sizes_as_people_type_them(text):
    assert value(SIZE, text) == 4096


def test_fractions_of_a_unit():
    assert (value(SIZE, "1.5G"), value(SIZE, ".5k")) == (3 << 29, 512)


@pytest.mark.parametrize(
    "text", ["", "abc", "1 gig", "-1", "1e3", "1,5G", "4.096", "1_000", "4KK", "0x", "٤", "9" * 30]
)
def test_a_bad_size_names_the_parameter_the_value_and_the_source(text):
    with pytest.raises(ParameterError) as caught:
        value(SIZE, text)
    assert f"{SIZE} = {text!r} (from MPICACHE_MCA_{SIZE}) is not a size" in str(caught.value)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *(("coll_mpicache_sync_device", text, True) for text in ("TRUE", "on", "1", "Yes")),
        *(("coll_mpicache_sync_device", text, False) for text in ("False", "OFF", "0", "no")),
        ("coll_mpicache_transport", "Shared, staged", ("staged", "shared")),
        ("coll_mpicache_transport", "^direct,native", ("staged", "shared", "twolevel", "nccl", "aware")),
        ("allocator_devicebucket_limit", "None", None),
        ("mpicache_show_mca_params", "on", ("default", "file", "enviro")),
        ("mpicache_show_mca_params", "enviro", ("enviro",)),
    ],
)
def test_other_kinds(name, text, expected):
    assert value(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("coll_mpicache_transport", text) for text in ("", "drect", "shared,^direct", "^all", "^")),
        ("coll_mpicache_sync_device", "2"),
        ("coll_mpicache_segment_size", "0"),
        ("allocator_devicebucket_divisions", "0"),
        ("allocator_devicebucket_divisions", "2.5"),
    ],
)
def test_other_bad_values(name, text):
    with pytest.raises(ParameterError, match=name):
        value(name, text)


@given(st.sampled_from([each for each in PARAMETERS if each.key != "param_files"]), st.text("0123456789.xkMiBon^, #'"))
def test_any_text_is_refused_or_shown_in_a_form_that_reads_back(parameter, text):
    try:
        parsed = value(parameter.name, text)
    except ParameterError:
        return
    assert value(parameter.name, parameter.kind.show(parsed)) == parsed
    assert value(parameter.name, parameter.plain(Settings(**{parameter.key: parsed}))) == parsed


def test_the_order_of_sources(tmp_path):
    for name, size in (("left", 3), ("right", 4)):
        (tmp_path / name).write_text(f"{SIZE} = 99\n{SIZE} = {size}\nmpicache_verbose = {size}")
    environ = {
        f"MPICACHE_MCA_{SIZE}": "1",
        f"OMPI_MCA_{SIZE}": "2",
        "OMPI_MCA_mpicache_param_files": f"{tmp_path}/left, {tmp_path}/right",
    }
    for expected, place in ((1, f"MPICACHE_MCA_{SIZE}"), (2, f"OMPI_MCA_{SIZE}"), (3, f"{tmp_path}/left, line 2")):
        resolved = resolve(environ)
        assert (resolved.settings.max_cache_size, resolved.sources[SIZE].place) == (expected, place)
        environ.pop(place, None)
    assert resolve({}).settings == Settings()


def test_the_default_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir(tmp_path / ".mpicache")
    (tmp_path / ".mpicache/mca-params.conf").write_text(f"{SIZE} = 8M")
    assert resolve({}).settings.max_cache_size == 8 << 20


QUOTES = ['""', "''", "\u201c\u201d", "\u201e\u201c", "\u2018\u2019", "  "]
CLEAN = f"# sizes\n\n{SIZE} = 4K\ncoll_mpicache_transport = ^direct\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("4K", "\u201c4\xa0KiB\u201d").replace(" = ", "\xa0= "),
        CLEAN.replace("sizes", "größen").encode("latin-1"),
        CLEAN.upper(),
        CLEAN.replace(" = ", "\t=").replace("4K", '"4K"  # small'),
        CLEAN.replace("coll_", "export MPICACHE_MCA_coll_"),
        f"--mca {SIZE} 4 KiB # small\n-mca coll_mpicache_transport '^direct'",
        f"export  MPICACHE_MCA_{SIZE}=4K  OMPI_MCA_coll_mpicache_transport='^direct' # MPICACHE_MCA_{SIZE}=8K",
        *(f"{SIZE}={a}4K{b}# MPICACHE_MCA_{SIZE}=8K\ncoll_mpicache_transport=^direct" for a, b in QUOTES),
        f"-x MPICACHE_MCA_{SIZE}=4K -x MPICACHE_MCA_coll_mpicache_transport=^direct",
        f"--mca {SIZE} 4K --mca coll_mpicache_transport ^direct",
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    resolved = from_file(tmp_path, data)
    assert not resolved.warnings
    assert dataclasses.replace(resolved.settings, param_files=()) == Settings(
        max_cache_size=4096, transport=("native", "staged", "shared", "twolevel", "nccl", "aware"), param_files=()
    )


@pytest.mark.parametrize("line", [f"{SIZE} 4K", f"{SIZE}: 4K", f"--mca {SIZE}", f"{SIZE} = big", "[section]"])
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(ParameterError, match=r"params\.conf, line 2"):
        from_file(tmp_path, f"\n{line}")


def test_a_named_file_must_be_readable_and_small(tmp_path):
    with pytest.raises(ParameterError, match="No such file"):
        resolve({"MPICACHE_MCA_mpicache_param_files": str(tmp_path / "missing")})
    with pytest.raises(ParameterError, match="too large"):
        from_file(tmp_path, "#" * (2 << 20))


def test_pipes_and_devices_are_refused_but_the_null_device_is_empty(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", "/dev/zero", tmp_path):
        with pytest.raises(ParameterError, match=r"not a regular file|a folder"):
            resolve({"MPICACHE_MCA_mpicache_param_files": str(path)})
    assert resolve({"MPICACHE_MCA_mpicache_param_files": os.devnull}).settings == Settings(param_files=(os.devnull,))


def test_a_value_in_a_legacy_encoding_is_not_misread(tmp_path):
    with pytest.raises(ParameterError, match=r"line 2: cannot decode.*UTF-8"):
        from_file(tmp_path, "\nmpicache_stats_dir = größen".encode("latin-1"))


def test_a_wrong_file_costs_little(tmp_path):
    with pytest.raises(ParameterError, match="line 1: the line is too long"):
        from_file(tmp_path, f"{SIZE} = {'9' * 500_000}x")
    assert len(from_file(tmp_path, "".join(f"name{number} = 1\n" for number in range(20_000))).warnings) == 21


@settings(max_examples=50)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n", "\t# größer\r\n"]),
    st.sampled_from(["{}={}", ' {} = "{}"', "{}\t=\t'{}'", "--mca {} {}", "export OMPI_MCA_{}={}", '-mca "{}"  "{}"']),
    st.sampled_from([str, str.upper, str.title]),
)
def test_any_way_of_saving_a_tuned_file_gives_the_same_settings(tmp_path_factory, encoding, end, form, case):
    folder = tmp_path_factory.getbasetemp()
    clean = from_file(folder, Path(__file__).with_name("tuned-v1.conf").read_bytes())
    tuned = [each for each in PARAMETERS if clean.sources[each.name].group == "file"]
    values = [(each, each.show(clean.settings)) for each in tuned]
    lines = [form.format(case(each.name), text if each.key == "tuned_for" else case(text)) for each, text in values]
    saved = from_file(folder, end.join(lines).encode(encoding))
    assert (saved.settings, saved.warnings) == (clean.settings, ())


PIECES = [
    SIZE,
    "coll_mpicache_timeout",
    "mpicache_file_version",
    "--mca ",
    *"= \n\r\0\x1b#'\"1.K\ufeff\xff",
    "9" * 5000,
]


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode) | st.binary())
def test_any_file_is_read_or_refused_with_its_line(tmp_path_factory, data):
    try:
        messages = from_file(tmp_path_factory.getbasetemp(), data).warnings[:20]
    except ParameterError as error:
        messages = [str(error)]
    assert all("params.conf, line " in message and message.isprintable() for message in messages)


@settings(max_examples=50)
@given(st.integers(1, 100_000), st.sampled_from([("", 1), ("ms", 0.001), (" S", 1), (" min", 60), ("h", 3600)]))
def test_times_in_any_unit_read_back(number, unit):
    seconds = kinds.DURATION.parse(f"{number}{unit[0]}")
    assert seconds == pytest.approx(number * unit[1])
    assert kinds.DURATION.parse(kinds.DURATION.show(seconds)) == seconds


@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e3", "1,5", "5 days", "0.0001", "1:30", "9" * 30])
def test_bad_times(text):
    with pytest.raises(ParameterError, match="is not a time"):
        value("coll_mpicache_warn_after", text)


def test_unknown_names_of_ours_warn_with_the_nearest():
    (warning,) = resolve({"MPICACHE_MCA_coll_mpicache_eagre_limit": "1", "OMPI_MCA_btl": "self"}).warnings
    assert warning.endswith("Did you mean coll_mpicache_eager_limit?")


def test_the_reference_page_is_current():
    """To renew it: mpicache info --markdown"""
    assert "\n".join(reference_table()) in (Path(__file__).parents[2] / "docs/parameters.md").read_text()

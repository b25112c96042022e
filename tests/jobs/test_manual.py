"""The manual says what the package does: its samples run, its signatures are true, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import mpicache
import places

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RUNNER = """
import sys
from mpi4py import MPI
for name, code in zip(sys.argv[1::2], sys.argv[2::2]):
    exec(compile(code, name, "exec"), {})
    MPI.COMM_WORLD.Barrier()
sys.stdout.write("all ran\\n")
"""


def samples(page):
    """With the page's line numbers. Without a GPU, NumPy stands in where a sample allows it."""
    text = page.read_text()
    for found in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        code = found[1] if places.REAL_GPU else found[1].replace("import cupy as xp", "import numpy as xp")
        if places.REAL_GPU or "import cupy" not in code:
            yield "\n" * text.count("\n", 0, found.start(1)) + code


def test_every_sample_runs(launch):
    arguments = [each for page in PAGES for code in samples(page) for each in (page, code)]
    output = launch("-m", "mpi4py", "-c", RUNNER, *arguments, ranks=4).stdout
    assert output.count("all ran") == 4
    assert "[10. 10. 10. 10.]" in output
    assert "the ranks made different calls. ranks 0-2: Allreduce of 8388608 bytes of float64, SUM; rank 3: " in output


def test_the_reference_has_every_public_name_with_its_signature():
    functions = {name: getattr(mpicache, name) for name in (*mpicache.__all__, "TimeoutError")}
    functions |= {name: getattr(mpicache.comm, name) for name in ("Bcast_many", "Allreduce_many", "Bcast_sharded")}
    page = (ROOT / "docs/api.md").read_text()
    for name, function in functions.items():
        if not inspect.isroutine(function):
            assert f"| `{name}`" in page
            continue
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
        shown = str(inspect.Signature(parameters)).replace("<class 'float'>", "float")
        assert f"| `{name}{re.sub('<mpi4py.MPI.Op.*?>', 'MPI.SUM', shown)}` |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path

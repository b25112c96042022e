"""Runs mpi4py's own tests on wrapped communicators. ci/mpi4py-tests fetches them and starts this:

mpiexec -n N mpicache run tests/mpi4py_suite.py FOLDER [--backends REGEX] [--types CODES] [ARGUMENTS OF ITS main.py]
"""

import argparse
import importlib
import re
import runpy
import sys

import mpicache

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("folder", help="the test folder of mpi4py's source distribution")
parser.add_argument("--backends", default=".*", help="the kinds of array to keep, such as numpy or .*cupy")
parser.add_argument("--types", help="the type codes to keep, such as bd")
parser.add_argument("--must-take", help="fail unless this transport carried some call")
arguments, rest = parser.parse_known_args()

if "--cupy" not in rest:
    sys.modules["cupy"] = None
if "--numba" not in rest:
    sys.modules["numba"] = None
sys.path.insert(0, arguments.folder)
backends = importlib.import_module("arrayimpl").ArrayBackends
backends[:] = [backend for backend in backends if re.fullmatch(arguments.backends, backend.backend)]
assert backends, f"no kind of array matches {arguments.backends}"
for backend in backends if arguments.types else ():
    backend.TypeMap = {code: datatype for code, datatype in backend.TypeMap.items() if code in arguments.types}

sys.argv = [f"{arguments.folder}/main.py", "--no-builddir", *rest]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    if end.code:
        raise
taken = {transport for each in mpicache.stats()["calls"].values() for transport in each}
assert arguments.must_take in (None, *taken), f"the calls took only {taken}"

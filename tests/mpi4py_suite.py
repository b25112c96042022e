"""Runs mpi4py's own tests on wrapped communicators. ci/mpi4py-tests fetches them and starts this:

mpiexec -n N mpicache run tests/mpi4py_suite.py FOLDER [--backends REGEX] [--types CODES] [ARGUMENTS OF ITS main.py]
"""

import argparse
import collections
import importlib
import re
import runpy
import sys

import mpi4py.MPI  # noqa: F401  (Before the private parts of mpicache, which this import loads.)
import numpy as np

import fake_cupy
import mpicache
import places

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("folder", help="the test folder of mpi4py's source distribution")
parser.add_argument("--backends", default=".*", help="the kinds of array to keep, such as numpy, .*cupy or fake")
parser.add_argument("--types", help="the type codes to keep, such as bd")
parser.add_argument("--must-take", help="fail unless this transport carried some call")
arguments, rest = parser.parse_known_args()

for library in ("cupy", "numba"):
    if f"--{library}" not in rest:
        sys.modules[library] = None
sys.path.insert(0, arguments.folder)
arrayimpl = importlib.import_module("arrayimpl")
recent = collections.deque(maxlen=8)  # A view of a fake array's layout does not keep its memory.


class OnTheFakeGpu(arrayimpl.ArrayNumPy):
    backend = "fake"
    address = property(lambda self: self.fake.address)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.fake = fake_cupy.filled(self.array)
        self.array = self.fake.layout
        recent.append(self.fake)

    def as_raw(self):
        return self.fake


def with_values_in_range(make):
    """The tests fill unsigned arrays with -1. They cast it for NumPy, but not for CuPy, which now refuses it too."""
    return lambda self, values, code, *rest: make(self, np.array(values).astype(code).tolist(), code, *rest)


if "--cupy" in rest:
    arrayimpl.GPUArrayCuPy.__init__ = with_values_in_range(arrayimpl.GPUArrayCuPy.__init__)
backends = arrayimpl.ArrayBackends
if arguments.backends == "fake":
    places.gpu()
    backends[:] = [OnTheFakeGpu]
else:
    backends[:] = [backend for backend in backends if re.fullmatch(arguments.backends, backend.backend)]
assert backends, f"no kind of array matches {arguments.backends}"
# By their names the tests know to leave out what CUDA-aware libraries get wrong. Here it must work.
for backend in backends:
    backend.backend += ", wrapped"
for backend in backends if arguments.types else ():
    backend.TypeMap = {code: datatype for code, datatype in backend.TypeMap.items() if code in arguments.types}

if arguments.backends == "fake" or {"--cupy", "--numba"} & set(rest):
    rest += ["-e", "test_p2p_buf_part"]  # CONTRIBUTING.md says why.

sys.argv = [f"{arguments.folder}/main.py", "--no-builddir", *rest]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    if end.code:
        raise
taken = {transport for each in mpicache.stats()["calls"].values() for transport in each}
assert arguments.must_take in (None, *taken), f"the calls took only {taken}"

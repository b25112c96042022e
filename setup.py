"""The compiled module. All else is in setup.cfg."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

CORE = Path("mpicache/_core")

setup(
    ext_modules=[
        Extension(
            "mpicache._core.native",
            [str(CORE / "native.pyx")],
            depends=sorted(str(path) for pattern in ("*.pxi", "*.h") for path in CORE.glob(pattern)),
            include_dirs=[str(CORE), numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
            libraries=["m", "pthread"],
            # Contraction would round sums differently from NumPy. Without traps, comparisons can be vectorized.
            extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"],
            # With no compiler the install goes on, and mpicache works over the MPI control plane.
            optional=True,
        )
    ]
)

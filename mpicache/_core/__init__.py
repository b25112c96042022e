"""The compiled module, which an install without a C compiler lacks."""

import importlib
from typing import Any

why_missing: str | None = None
try:
    native: Any = importlib.import_module(f"{__name__}.native")
except ImportError as _error:
    native, why_missing = None, str(_error)

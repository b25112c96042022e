"""Our errors. Each also derives from the builtin that a Python user would catch."""

import builtins


class Error(Exception):
    """Base of every error that mpicache defines."""


class ParameterError(Error, ValueError):
    """A parameter has a bad value, or ranks disagree on one that steers collectives."""


class OutOfMemoryError(Error, MemoryError):
    """A pool cannot supply a block, even after freeing what is idle."""


class MismatchError(Error, ValueError):
    """The ranks made different calls, or another rank's arguments were refused. No buffer has changed."""


class TimeoutError(Error, builtins.TimeoutError):
    """A collective waited for longer than coll_mpicache_timeout. Its communicator cannot be used any more."""


class UnsupportedError(Error, NotImplementedError):
    """mpicache cannot do this with a device array."""


class ClosedError(Error, ValueError):
    """A scope or a workspace was used after it had been closed."""


class ReentryError(Error, RuntimeError):
    """The cache was called by code that had interrupted it on the same thread."""


class InvalidFreeError(Error, ValueError):
    """The cache was given an address that it does not hold as a live block."""


class CollectiveError(Error, RuntimeError):
    """A rank failed while data was moving. The destination buffers hold no defined value."""


def error_text(error: BaseException) -> str:
    """One line that stands for `error` on another rank or in the log."""
    return f"{type(error).__name__}: {error}"

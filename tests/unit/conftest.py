import gc

import pytest

import mpicache
from cached_arrays import held
from mpicache._memory import pools, scopes
from mpicache._params import Settings


@pytest.fixture
def configure(monkeypatch, gpu):
    """A cache for this test alone, in which nothing may be left."""
    monkeypatch.setattr(scopes, "_unowned", [])

    def use(**changes):
        monkeypatch.setattr(pools, "_default", pools.Pools(Settings(**changes)))

    use()
    yield use
    gc.collect()
    mpicache.empty_cache()
    assert not any(map(held, mpicache.stats()["pools"]))

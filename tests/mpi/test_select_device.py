"""select_device() and JAX, which ignores the current GPU."""

import importlib.util
import os
import sys
import types
from unittest import mock

import pytest

import internals
import mpicache

ADVICE = 'jax.config.update("jax_cuda_visible_devices", "2")'


@pytest.fixture(autouse=True)
def _third_of_four_gpus(monkeypatch):
    internals.split_machines(monkeypatch, lambda _: mock.Mock(rank=2))
    monkeypatch.setattr(internals.frontend(), "count", lambda: 4)
    monkeypatch.setattr(internals.frontend(), "select", mock.Mock())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    environment = dict(os.environ)
    yield
    assert all(os.environ.get(name) == environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"))


@pytest.mark.parametrize(
    ("started_on", "settings", "default", "warns"),
    [
        ([0, 1, 2, 3], {}, 2, False),
        ([1, 2], {}, 2, False),
        ([2], {}, None, False),
        ([0], {}, None, True),
        ([], {}, None, False),
        ([0, 1, 2, 3], {"jax_default_device": "cpu"}, None, False),
        (None, {}, None, True),
        (None, {"jax_cuda_visible_devices": "2"}, None, False),
        (None, {"jax_cuda_visible_devices": "1,2"}, None, True),
        (None, {"jax_platforms": "cpu"}, None, False),
    ],
)
def test_jax_follows_or_the_log_says_what_to_set(caplog, started_on, settings, default, warns):
    values = {"jax_default_device": None, "jax_platforms": None, "jax_cuda_visible_devices": "all", **settings}
    jax = mock.Mock(config=mock.Mock(read=values.get, **values))
    gpus = {number: mock.Mock(platform="gpu", local_hardware_id=number) for number in started_on or ()}
    jax.local_devices.return_value = list(gpus.values()) or [mock.Mock(platform="cpu")]
    bridge = types.SimpleNamespace(backends_are_initialized=lambda: started_on is not None)
    with mock.patch.dict(sys.modules, {"jax": jax, "jax._src.xla_bridge": bridge}):
        assert mpicache.select_device() == 2
    assert jax.config.update.mock_calls == ([mock.call("jax_default_device", gpus[default])] if default else [])
    assert (ADVICE in caplog.text) == warns
    assert started_on is not None or not jax.local_devices.called


def test_a_later_import_of_jax_warns_once(monkeypatch, caplog, tmp_path):
    (tmp_path / "jax").mkdir()
    for name, text in {"__init__": "from . import one, two", "one": "", "two": ""}.items():
        (tmp_path / "jax" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("jax", None)
        mpicache.select_device()
        assert "jax" not in sys.modules
        assert importlib.util.find_spec("jax") and not caplog.text
        importlib.import_module("jax")
    assert caplog.text.count(ADVICE) == 1


def test_the_real_jax_has_what_is_asked_of_it(jnp, caplog):
    jax = sys.modules["jax"]
    assert jax.config.read("jax_cuda_visible_devices") == "all"
    assert jax.config.jax_default_device is None
    (device,) = jnp.zeros(1).devices()
    assert sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    assert device.local_hardware_id == 0
    internals.point_jax(jax, 0)
    assert not caplog.text

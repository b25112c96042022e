"""Asking each MPI library whether it takes device addresses. The libraries are stand-ins."""

import ctypes
import types

import pytest
from mpi4py import MPI

import internals

aware = internals.unit("aware detection")
threshold = internals.unit("aware").threshold

OPEN_MPI_4, OPEN_MPI_5, MPICH = ("Open MPI", (4, 1, 6)), ("Open MPI", (5, 0, 0)), ("MPICH", (4, 2, 0))
YES, NO = {"MPIX_Query_cuda_support": lambda: 1}, {"MPIX_Query_cuda_support": lambda: 0}
UCX, CRAY_ON = ["ucx", "libuct_cuda.so"], {"MPICH_GPU_SUPPORT_ENABLED": "1"}


def mpich(answer):
    return {"MPIX_GPU_query_support": lambda kind, result: setattr(result._obj, "value", answer * (kind == 0)) or 0}


@pytest.mark.parametrize(
    ("vendor", "symbols", "loaded", "environ", "supported"),
    [
        (OPEN_MPI_5, {}, [], {}, False),
        (OPEN_MPI_5, NO, [], {}, False),
        (OPEN_MPI_5, YES, [], {}, True),
        (OPEN_MPI_5, YES, ["cm"], {}, False),
        (OPEN_MPI_5, YES, UCX, {}, True),
        (OPEN_MPI_5, YES, UCX[:1], {}, False),
        (OPEN_MPI_5, YES, UCX, {"UCX_TLS": "sm,cuda_copy"}, True),
        (OPEN_MPI_5, YES, UCX, {"UCX_TLS": "sm,tcp"}, False),
        (OPEN_MPI_5, YES, UCX, {"UCX_TLS": "^cuda"}, False),
        (OPEN_MPI_5, YES, UCX, {"UCX_TLS": "^tcp"}, True),
        (OPEN_MPI_4, {**YES, "opal_cuda_support": True}, [], {}, True),
        (OPEN_MPI_4, {**YES, "opal_cuda_support": False}, [], {}, False),
        (MPICH, mpich(1), [], {}, True),
        (MPICH, mpich(0), [], {}, False),
        (("CRAY MPICH", (8,)), {}, ["libmpi_gtl_cuda.so"], CRAY_ON, True),
        (("CRAY MPICH", (8,)), {}, ["libmpi_gtl_cuda.so"], {}, False),
        (("CRAY MPICH", (8,)), {}, ["libmpi_gtl_hsa.so"], CRAY_ON, False),
    ],
)
def test_support(monkeypatch, vendor, symbols, loaded, environ, supported):
    """For Open MPI, `loaded` starts with the pml."""
    library = types.SimpleNamespace(__file__="", get_vendor=lambda: vendor, Get_library_version=lambda: vendor[0])
    flag = types.SimpleNamespace(in_dll=lambda _, name: ctypes.c_bool(symbols[name]))
    foreign = {**vars(ctypes), "CDLL": lambda _: types.SimpleNamespace(**symbols), "c_bool": flag}
    monkeypatch.setattr(aware, "MPI", library)
    monkeypatch.setattr(aware, "ctypes", types.SimpleNamespace(**foreign))
    monkeypatch.setattr(aware, "os", types.SimpleNamespace(environ=environ))
    monkeypatch.setattr(aware, "_loaded", lambda name: any(name in each for each in loaded))
    layer = next(iter(loaded), "ob1") if vendor[0] == "Open MPI" else None
    monkeypatch.setattr(aware, "open_mpi_layer", lambda: layer)
    monkeypatch.setattr(aware.driver, "listed_models", list)
    assert (aware.unsupported.__wrapped__() is None) == supported


SWITCHES = {
    "CRAY MPICH": ("MPICH_GPU_IPC_ENABLED", "0"),
    "MPICH": ("MPIR_CVAR_NOLOCAL", "1"),
    "ob1": ("OMPI_MCA_btl_smcuda_use_cuda_ipc", "0"),
}


@pytest.fixture
def guard(monkeypatch):
    """Gives what `unsupported` says of a CUDA-aware library, which is a vendor or Open MPI's pml, beside 4 GPUs."""

    def ask(name, visible, environ, listed=4, in_force=None):
        layer = name if name.islower() else None
        vendor = "Open MPI" if layer else name.removeprefix("CRAY ")
        library = types.SimpleNamespace(__file__="", get_vendor=lambda: (vendor, ()), Get_library_version=lambda: name)
        monkeypatch.setattr(aware, "MPI", library)
        monkeypatch.setattr(aware, "os", types.SimpleNamespace(environ=environ))
        monkeypatch.setattr(aware, "_reports_support", lambda _: True)
        monkeypatch.setattr(aware, "_ucx_has_cuda", lambda: True)
        monkeypatch.setattr(aware, "open_mpi_layer", lambda: layer)
        monkeypatch.setattr(aware, "_open_mpi_integer", lambda _: in_force)
        monkeypatch.setattr(aware.driver, "listed_models", lambda: ["a GPU"] * listed)
        monkeypatch.setattr(internals.frontend(), "count", lambda: visible)
        return aware.unsupported.__wrapped__()

    return ask


@pytest.mark.parametrize("library", [*SWITCHES, "MVAPICH", "ucx"])
@pytest.mark.parametrize("visible", [1, 2, 3, 4])
def test_hidden_gpus_need_the_librarys_own_switch(guard, library, visible):
    for owner in (None, *SWITCHES):
        reason = guard(library, visible, dict([SWITCHES[owner]] if owner else []))
        assert (reason is None) == (visible == 4 or library in (owner, "ucx"))
        if reason and library in SWITCHES:
            assert reason.endswith("=".join(SWITCHES[library]))


def test_hidden_gpus_where_the_drivers_list_is_hidden_too(guard):
    assert guard("MPICH", 2, {"SLURM_GPUS_ON_NODE": "4"}, listed=0)
    assert not guard("MPICH", 4, {"SLURM_GPUS_ON_NODE": "4"}, listed=0)


def test_open_mpis_switch_is_the_value_in_force(guard):
    assert not guard("ob1", 1, {}, in_force=0)
    assert guard("ob1", 1, dict([SWITCHES["ob1"]]), in_force=1)


def test_the_running_open_mpi_gives_its_parameters():
    assert aware._open_mpi_integer("no_such_parameter") is None
    if aware.open_mpi_layer() == "ob1":
        assert aware._open_mpi_integer("pml_ob1_free_list_inc") == 64


def test_the_running_open_mpi_names_its_pml():
    assert aware.open_mpi_layer() in (("ob1", "ucx", "cm") if MPI.get_vendor()[0] == "Open MPI" else (None,))


def test_ob1_is_no_default(monkeypatch):
    monkeypatch.setattr(aware, "open_mpi_layer", lambda: "ob1")
    assert threshold(internals.settings()) > 1 << 40
    assert threshold(internals.settings(aware_threshold=4096)) == 4096

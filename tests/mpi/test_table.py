"""The table of MPI's calls agrees with the installed mpi4py, with mpi4jax and with the C shim."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from allranks.rank.probes import native
from allranks.runtimes import calls
from allranks.runtimes.calls import CALLS, MPI4JAX, Form, Layout, MayLeave, Purpose

NATIVE = Path(native.__file__).parent
COLLECTIVES = [call for call in CALLS if call.purpose is Purpose.COLLECTIVE]
# In a process of its own, so that this one never loads MPI.
LIST_METHODS = """
import inspect, json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
methods = {}
for owner in ("Comm", "Request", "Prequest", "Message", "File", "Win"):
    own = methods[owner] = {}
    for cls in vars(MPI).values():
        if isinstance(cls, type) and issubclass(cls, getattr(MPI, owner)):
            for name in vars(cls):
                if not name.startswith("_") and callable(getattr(cls, name)):
                    own[name] = list(inspect.signature(getattr(cls, name)).parameters)
print(json.dumps(methods))
"""


@pytest.fixture(scope="module")
def methods():
    """The parameters of mpi4py's methods, by class and name."""
    return json.loads(subprocess.check_output([sys.executable, "-c", LIST_METHODS], timeout=60))


def test_every_call_in_the_table_is_a_method_of_mpi4py(methods):
    assert [call.name for call in CALLS if call.owner and call.name not in methods[call.owner]] == []


def test_every_method_of_a_communicator_that_takes_data_is_in_the_table(methods):
    data = {"buf", "sendbuf", "obj", "sendobj"}
    with_data = {name for name, parameters in methods["Comm"].items() if data & set(parameters)}
    unknown = {name for name in with_data if not (calls.find(name) and calls.find(name).moves_data)}
    assert unknown == {"Attach_buffer", "Psend_init", "Precv_init"}  # the shim records none of these


def test_roots_reductions_and_buffers_are_as_in_the_signatures(methods):
    for call in COLLECTIVES:
        parameters = methods["Comm"][call.name]
        buffers = [layout for layout in (call.sends, call.receives) if layout is not Layout.ABSENT]
        assert call.is_rooted == ("root" in parameters), call
        assert call.reduces == ("op" in parameters), call
        assert len(buffers) == len([name for name in parameters if name.endswith("buf")]), call


def test_collectives_on_objects_take_the_object_then_the_reduction_then_the_root(methods):
    on_objects = [call for call in COLLECTIVES if call.name.lower() in methods["Comm"] and call.sends_data]
    assert len(on_objects) == 11
    for call in on_objects:
        assert methods["Comm"][call.name.lower()][2:] == ["op"] * call.reduces + ["root"] * call.is_rooted


def test_the_shim_has_the_same_collectives_and_lets_the_same_ranks_leave():
    [numbered] = re.findall(r"enum \{ (AWAITS_ALL, .*) \};", (NATIVE / "mpi_guard.h").read_text())
    styles = numbered.split(", ")
    text = (NATIVE / "mpi_collectives.h").read_text()
    found = re.findall(rf"\(([A-Z][a-z_]+), (I[a-z_]+),.*?({'|'.join(styles)})", text, re.DOTALL)
    in_shim = {}
    for blocking, nonblocking, style in found:
        in_shim[blocking] = in_shim[nonblocking] = MayLeave(styles.index(style))
    assert in_shim == {call.name: call.may_leave for call in COLLECTIVES if call.form is not Form.PERSISTENT}


def test_the_table_has_every_call_on_communicators_that_the_shim_records():
    text = (NATIVE / "mpi_constructors.h").read_text()
    recorded = set(re.findall(r'"([A-Z][a-z_]+)"', text))
    assert len(recorded) > 10
    assert [name for name in recorded if not calls.has_purpose(name, Purpose.SHARED)] == []


def test_the_table_has_the_operations_of_mpi4jax():
    spec = importlib.util.find_spec("mpi4jax")
    if spec is None:
        pytest.skip("mpi4jax is not installed")
    modules = Path(spec.origin).parent.glob("_src/collective_ops/[a-z]*.py")
    assert sorted(module.stem.capitalize() for module in modules) == sorted(MPI4JAX)


@pytest.mark.parametrize("name", ["Bcast", "bcast", "Ibcast", "Bcast_init", "persistent Bcast"])
def test_each_spelling_leads_to_its_function(name):
    assert calls.find(name).base == "Bcast"

"""The programs of tests/mpi on Debian's Open MPI, which has no persistent collectives."""

import pytest

from tests.hosts.test_openmpi import laptop, notebook  # noqa: F401
from tests.mpi.test_families import HEALTHY, RING, SKIPPED
from tests.mpi.test_misuse import SETUP, SHARED, WRONG_TYPES

pytestmark = pytest.mark.hosts

CELL = "%%allranks --timeout 20 --out report\n"
START = f"{CELL}comm, path = MPI.COMM_WORLD, 'data'\n{RING}"


@pytest.mark.parametrize("family", [name for name in HEALTHY if "persistent" not in name])
def test_healthy_use_gives_right_results(notebook, family):  # noqa: F811
    assert notebook.run(START + HEALTHY[family][0]).verdict == ("none", [], None)


@pytest.mark.parametrize("family", [name for name in SKIPPED if "persistent" not in name])
def test_a_rank_that_skips_a_call_is_absent_and_the_object_works_afterwards(notebook, family):  # noqa: F811
    before, call, after = SKIPPED[family]
    notebook.run(START + before)
    assert notebook.attempt(f"{CELL}if rank != 2: {call}").verdict == ("absent", [2], 2)
    notebook.run(CELL + after)


@pytest.mark.parametrize("name", WRONG_TYPES)
def test_numbers_that_are_read_as_another_type_are_a_mismatch(notebook, name):  # noqa: F811
    notebook.run(f"{START}size = 3{SETUP}")
    assert notebook.attempt(CELL + WRONG_TYPES[name][0]).verdict[0] == "mismatch"


@pytest.mark.parametrize("name", SHARED)
def test_two_open_receives_into_one_buffer_are_found(notebook, name):  # noqa: F811
    notebook.run(f"{START}size = 3{SETUP}")
    source = f"if rank == 1: {SHARED[name]}\nif rank == 0: [comm.Send(reals[:2], 1, tag) for tag in (0, 1)]"
    assert notebook.attempt(CELL + source).verdict == ("values", [1], 2)

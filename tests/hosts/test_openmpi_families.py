"""The programs of tests/mpi/test_families.py on Debian's Open MPI, which has no persistent collectives."""

import pytest

from tests.hosts.test_openmpi import laptop, notebook  # noqa: F401
from tests.mpi.test_families import HEALTHY, RING, SKIPPED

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

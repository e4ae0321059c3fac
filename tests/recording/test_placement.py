"""MPI ranks find their run's folder without a message."""

import os
import time
from pathlib import Path

import pytest

from allranks.agent.to_storage.placement import Placement
from allranks.protocol.rank import StartRecording
from allranks.rank.record.launcher import launch_id
from allranks.trace import layout
from allranks.trace.entries.process import Identity
from allranks.trace.storage import locate

IN_SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("rank", "size", "job"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
        ("PMI_RANK", "PMI_SIZE", "I_MPI_HYDRA_UUID"),
        ("PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_APID"),
        ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"),
    ],
)
def test_the_ranks_of_a_launch_share_an_id_that_the_next_launch_lacks(monkeypatch, rank, size, job):
    def id_of(own_rank, own_job):
        # An inner launcher's daemon may run in another step of Slurm on each host.
        outer = IN_SLURM | {"SLURM_STEP_ID": own_rank}
        monkeypatch.setattr(os, "environ", outer | {rank: own_rank, size: "2", job: own_job})
        return launch_id()

    assert id_of("0", "a") == id_of("1", "a") != id_of("0", "b")


def join(out, rank, entered):
    options = StartRecording(str(out), 300, False, "alone", "same-id", None, None, None)
    place = Placement(options, locate(out)).in_mpi_world(Identity(rank, 3, entered), entered)
    layout.ensure_manifest(place.folder, place.size)
    return Path(str(place.folder))


def test_jobs_with_one_id_never_share_a_folder(tmp_path):
    jobs = []
    for _ in range(3):
        entered = time.time_ns()
        jobs.append({join(tmp_path, rank, entered) for rank in (2, 0, 1)})
    assert [len(folders) for folders in jobs] == [1, 1, 1]
    assert len(set.union(*jobs)) == 3


def test_a_rank_does_not_take_the_free_place_in_an_earlier_job(tmp_path):
    earlier = join(tmp_path, 0, time.time_ns())
    os.utime(earlier / layout.MANIFEST, (0, time.time() - 3600))
    entered = time.time_ns()
    assert join(tmp_path, 1, entered) == join(tmp_path, 0, entered) != earlier

"""Which failures a rank is blamed for where the traces of its peers are out of sight."""

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.runtimes.launchers import PMI, SRUN
from allranks.trace.entries.process import Death, Message
from allranks.trace.entries.startup import JAX_INIT, MPI_INIT, Join, Launcher
from allranks.trace.records import State
from tests.made_up import EPOCH, Job

ECHO = "F0102 client.h:80] Terminating process because the JAX distributed service detected fatal errors."
SILENT_PEER = "Task 1 heartbeat timeout. This indicates that the remote task has failed."
MPIEXEC, SLURM = Launcher(PMI.launcher, 0, 2, is_mpi=True), Launcher(SRUN.launcher, 0, 2)


def failed(rank=1, call=JAX_INIT, launcher=None, waited=None, words="", shared=False, error="", **death):
    job = Job(2, recorded=True, timeout=300).launch([rank])
    if waited is not None:
        job.launch([rank], state=State.ENTERED)
    if error:
        job.raises([rank], "Exception", error)
    else:
        job.set([rank], death=Death(EPOCH + int((waited or 0) * 1e9), **death))
    job.set([rank], joins={call: Join(EPOCH, call, launcher=launcher, rank=rank, size=2, state="done")})
    cell = job.set([rank], messages=(Message(EPOCH, words, shared),) if words else ()).cell(after=waited or 0)
    del cell.ranks[1 - rank]
    return cell


FIRST = {
    "process 0 is killed": {"rank": 0},
    "in a step": {"rank": 0, "waited": 0.1},
    "under srun": {"rank": 0, "launcher": SLURM},
    "and its peers say so in the same file": {"rank": 0, "words": ECHO, "shared": True},
    "another is killed without a word": {"was_heard": True},
    "in a container": {"how": "killed by SIGKILL"},
    "for memory": {"call": MPI_INIT, "out_of_memory": True},
    "a segmentation fault": {"call": MPI_INIT, "how": "segmentation fault"},
    "os._exit": {"launcher": MPIEXEC, "how": "exited with status 3", "by_call": True},
    "an abort in host code": {"how": "aborted", "words": "double free or corruption"},
    "an error": {"call": MPI_INIT, "error": "bad record"},
}
PERHAPS_SECOND = {
    "JAX aborts it": {"how": "aborted", "words": ECHO},
    "with words that nobody hears": {"how": "aborted"},
    "in a container": {"how": "killed by SIGABRT"},
    "behind the program's faulthandler": {"was_heard": True, "words": ECHO, "shared": True},
    "and unheard": {},
    "process 0 gives a peer up": {"rank": 0, "words": SILENT_PEER, "shared": True},
    "it has long waited": {"rank": 0, "waited": 2},
    "its watchdog ends a wait": {"waited": 60, "how": "exited with status 1", "by_call": True},
    "an abort in a call": {"waited": 0.1, "how": "aborted", "words": "terminate called after throwing"},
    "mpiexec kills it": {"rank": 0, "launcher": MPIEXEC, "was_heard": True},
    "as a neighbour lacks memory": {"call": MPI_INIT, "waited": 0.1, "out_of_memory": True},
    "a launcher ends its container": {"call": MPI_INIT, "how": "killed by SIGTERM"},
    "MPI fails": {"call": MPI_INIT, "error": "Other MPI error, error stack: ..."},
}


@pytest.mark.parametrize("case", FIRST)
def test_a_failure_that_no_peer_leads_to_is_a_finding(case):
    cell = failed(**FIRST[case])
    assert [list(finding.culprits) for finding in diagnose(cell).findings] == [list(cell.ranks)]


@pytest.mark.parametrize("case", PERHAPS_SECOND)
def test_one_that_may_follow_from_a_peers_is_not(case):
    assert diagnose(failed(**PERHAPS_SECOND[case])).findings == ()

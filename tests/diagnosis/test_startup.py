"""What tells a job that failed to form from independent tasks, and a worker that joins again from a restart."""

import pytest
from msgspec.structs import replace

from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs.reader import read_logs
from allranks.source.joining import UsersModules, always_runs
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Message
from allranks.trace.entries.startup import JAX_INIT, Alone, Backend, Join, Launcher
from allranks.views.text import verdict_text
from tests.made_up import EPOCH, Job

LINE = Frame("train.py", 3)
TRAINER = Alone(Launcher("srun", 0, 2), "same", looks_for_cluster=True, initialize=LINE, about_processes=LINE)


def text_of(job):
    cell = job.cell()
    return verdict_text(cell, diagnose(cell))


def lone_job(alone):
    return Job(2, recorded=True).set([0, 1], backend=Backend(EPOCH, (LINE,), "cpu", "done", alone=alone))


@pytest.mark.parametrize(
    ("changes", "beginning"),
    [
        ({}, "srun started 2 processes, but they never joined one JAX job  (mismatch)"),
        ({"initialize": None, "about_all_devices": LINE}, "srun started 2 processes, but they never joined"),
        ({"about_processes": None}, "no finding, but the processes never joined"),
        ({"looks_for_cluster": False, "about_all_devices": LINE}, "no finding, but the processes never joined"),
        ({"own_task": LINE}, "no finding, but the processes never joined"),
        ({"launcher": Launcher("a script", 0, 8, is_exact=False)}, "no divergence"),  # two runs with the same RANK
        ({"initialize": None, "about_processes": None}, "no divergence"),
    ],
)
def test_processes_that_never_joined_are_a_finding_only_with_evidence(changes, beginning):
    assert text_of(lone_job(replace(TRAINER, **changes)).end()).startswith(beginning)


@pytest.mark.parametrize(("size", "beginning"), [(0, "no finding, but"), (2, "Kubernetes started several processes")])
def test_pods_that_never_joined_are_a_finding_only_if_they_were_counted(size, beginning):
    job = Job(2, recorded=True)
    for rank in job.all:
        alone = replace(TRAINER, launcher=Launcher("Kubernetes", rank, size, is_exact=False))
        job.set([rank], backend=Backend(EPOCH, (LINE,), "cpu", "done", alone=alone))
    assert text_of(job.end()).startswith(beginning)


def test_an_error_of_such_processes_stays_the_finding():
    text = text_of(lone_job(TRAINER).raises([0, 1]))
    assert text.startswith("ranks 0-1 raised ValueError") and "note: srun started 2 processes" in text


@pytest.mark.parametrize("field", ["arguments", "environment"])
def test_processes_that_were_not_started_alike_get_only_a_note(field):
    other = Backend(EPOCH, (LINE,), "cpu", "done", alone=replace(TRAINER, **{field: "other"}))
    assert text_of(lone_job(TRAINER).set([1], backend=other).end()).startswith("no finding, but")


RANK = "R = int(os.environ['PMI_RANK'])\n"


@pytest.mark.parametrize(
    "source",
    [
        RANK + "seed = R + 1",
        RANK + "print(train(rates[R]))",
        "seed = int(os.getenv('OMPI_COMM_WORLD_RANK'))\ntrain(seed)",
        "config['seed'] = int(os.environ['SLURM_PROCID'])",
        "def task():\n    return int(os.environ['SLURM_PROCID'])\ntrain(task())",
        "rate = rates[int(os.environ['PMI_RANK'])]\nprint(rate)",
        "loss = train(int(os.environ['PMI_RANK']))\nprint(loss)",
        "def main():\n    return train(int(os.environ['PMI_RANK']))\nmain()",
        "train(submitit.JobEnvironment().global_rank)",
        "def main():\n    from mpi4py import MPI",
        "import optuna",
        "wandb.agent(sweep, train)",
        "os.open(claim, os.O_CREAT | os.O_EXCL)",
        "try:\n    os.mkdir(task)\nexcept FileExistsError:\n    pass",
        "key = jax.random.key(os.getpid())",
        "key = jax.random.key(int(time.time()))",
        "rate = random.choice(rates)",
        "rng = np.random.default_rng()",
    ],
)
def test_ways_in_which_a_sweep_s_tasks_get_their_work(source):
    assert UsersModules({"train.py": source}).own_task()


@pytest.mark.parametrize(
    "source",
    [
        RANK + "jax.distributed.initialize(a, 2, R)",
        RANK + "options = dict(process_id=R)",
        RANK + "print(R, f'rank {R} on {socket.gethostname()}: {loss}')",
        "R, N = int(os.environ['PMI_RANK']), int(os.environ['PMI_SIZE'])\nbatch = 8 // N",
        "if 'SLURM_PROCID' in os.environ:\n    jax.distributed.initialize()",
        "# os.environ['PMI_RANK']\ntrain()",
        "began = time.time()\nx = jax.random.uniform(key)\nrng = np.random.default_rng(0)",
    ],
)
def test_what_gives_no_process_work_of_its_own(source):
    assert UsersModules({"train.py": source}).own_task() is None


JOIN = "jax.distributed.initialize()"


@pytest.mark.parametrize(
    ("source", "line", "is_automatic"),
    [
        (f"if 'NODES' in os.environ: {JOIN}", 1, True),
        (f"if jax.process_count() > 1: {JOIN}", 1, True),
        (f"size = int(os.getenv('SLURM_NTASKS', 1))\nif size > 1: {JOIN}", 2, True),
        (f"def on_cluster(): return 'NODES' in os.environ\nif on_cluster(): {JOIN}", 2, True),
        (f"def join():\n    if not os.getenv('NODES'): return\n    {JOIN}\njoin()", 2, True),
        (f"def join(): {JOIN}\nif __name__ == '__main__':\n    if os.getenv('NODES'): join()", 3, True),
        ("from jax.distributed import initialize as join\nif os.getenv('NODES'): join()", 2, True),
        ("try: jax.distributed.initialize(os.environ['HEAD'])\nexcept KeyError: pass", None, True),
        (f"if args.distributed: {JOIN}", 1, False),
        (f"if args.distributed and 'NODES' in os.environ: {JOIN}", 1, False),
        (f"def join():\n    if 'NODES' in os.environ: {JOIN}\nif config.multihost: join()", 3, False),
        (f"def join():\n    try: {JOIN}\n    except ValueError: pass\nif config.multihost: join()", 4, False),
        (f"def initialize(): {JOIN}\nif os.getenv('NODES'):\n    print(initialize())", 2, True),
        (JOIN, None, False),
    ],
)
def test_a_program_looks_for_a_cluster_unless_an_option_decides(source, line, is_automatic):
    precondition = UsersModules({"train.py": source}).precondition()
    assert (precondition.condition and precondition.condition.line, precondition.is_automatic) == (line, is_automatic)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1\ny = 2\njoin()", True),
        ("x = 1\nif __name__ == '__main__':\n    join()", False),
        ("def f():\n    if is_worker(): return\n    join()", False),
        ("x = 1\ntry:\n    join()\nexcept Exception: pass", False),
    ],
)
def test_a_worker_is_sure_to_join_only_if_nothing_can_keep_it_from_that(source, expected):
    assert always_runs(source, 3) == expected


TAKEN = Message(EPOCH, "E0102 a.cc:518] 1 unexpectedly tried to connect with a different incarnation.")


@pytest.mark.parametrize(("hearers", "cause"), [([0, 1], "mismatch"), ([0], "crash")])
def test_a_second_process_is_the_cause_only_if_the_first_lived_to_hear_of_it(hearers, cause):
    job = Job(2, recorded=True).dies([1]).dies([0], "killed by SIGABRT", after=5).set(hearers, messages=(TAKEN,))
    for rank in job.all:
        job.set([rank], joins={JAX_INIT: Join(EPOCH, JAX_INIT, (LINE,), rank=rank, size=2, state="done")})
    finding = diagnose(job.cell()).findings[0]
    assert (finding.cause, finding.culprits) == (cause, (1,))


ON_CPUS = Backend(EPOCH, (LINE,), "cpu", "done", has_peers=True)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (replace(ON_CPUS, platform="gpu"), ON_CPUS, "rank 1 fell back to CPUs, and rank 0 did not  (mismatch)"),
        (replace(ON_CPUS, unused="TPU"), replace(ON_CPUS, unused="TPU"), "note: JAX fell back to CPUs on ranks 0-1"),
        (replace(ON_CPUS, platform="gpu"), replace(ON_CPUS, is_cpu_wanted=True), ""),
        (Backend(EPOCH, platform="tpu"), ON_CPUS, ""),  # every process tries that for a moment
        (ON_CPUS, ON_CPUS, ""),
    ],
)
def test_cpus_are_told_of_only_where_an_accelerator_was_meant(first, second, words):
    text = text_of(Job(2, recorded=True, timeout=300).set([0], backend=first).set([1], backend=second).end())
    assert words in text and ("CPUs" in text) == bool(words)


def test_a_log_names_the_rank_that_fell_back_though_the_job_went_on(tmp_path):
    warning = "An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed. Falling back."
    steps = [f"{rank}: step {step} loss 0.5" for step in range(9) for rank in (0, 1)]
    (tmp_path / "job.log").write_text("\n".join([f"1: WARNING:jax._src.xla_bridge:{warning}", *steps]))
    verdict = diagnose(read_logs([tmp_path / "job.log"]))
    assert verdict.loose_end == "JAX fell back to CPUs" and "CPUs in rank 1" in verdict.notes[0]

"""Real jobs that start otherwise than their users think, and healthy ones that look alike."""

import contextlib
import textwrap

import psutil
import pytest

import allranks
from tests.ranks import eventually, free_address, run_script
from tests.recording.jobs import has_ended, launched, log_of, mpiexec, processes, record, report_so_far

pytestmark = pytest.mark.slow

CLUSTER = """
import os, sys
import jax
def join(**options):
    jax.distributed.initialize(
        sys.argv[1], 2, process_id=int(os.environ["PMI_RANK"]), coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate", **options,
    )
"""
TRAINER = """
import os, jax, cluster
if "NODE_LIST" in os.environ:
    cluster.join()
print("hosts", jax.process_count())
"""


def started(folder, source, commands=None, flags=("--abort",)):
    """Two processes under mpiexec."""
    (folder / "cluster.py").write_text(CLUSTER)
    (folder / "job.py").write_text(textwrap.dedent(source))
    address = free_address()
    return launched(folder, commands or [[*mpiexec(2), *record(*flags), address]])


def run_job(folder, source, commands=None, flags=("--abort",)):
    """Returns the job's exit status, its log and the report."""
    with started(folder, source, commands, flags) as (launcher,):
        status = launcher.wait(60)
        eventually(lambda: has_ended(folder))
    return status, log_of(folder), allranks.load(folder / "trace")


def first_finding(folder, source):
    """For a job whose worker outlives the ranks, and keeps the launcher from ending."""

    def has_finding():
        report = report_so_far(folder)
        return report is not None and report.cause != "none"

    with started(folder, source, flags=("--timeout", 10)):
        try:
            eventually(has_finding, 40)
            return allranks.load(folder / "trace")
        finally:
            for process in processes(folder, "multiprocessing") + processes(folder, "job.py"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def is_marked(folder, report):
    return (folder / report.site.file).read_text().splitlines()[report.site.line - 1].endswith("# HERE")


# Processes that never join


def test_processes_that_never_join_are_a_finding_in_the_log_and_are_not_ended(tmp_path):
    status, log, report = run_job(tmp_path, TRAINER)
    assert (status, report.cause, report.culprits) == (0, "mismatch", []), str(report)
    assert log.count("never joined one JAX job  (mismatch)") == 1, log
    assert "uses JAX without having called initialize at cluster.py:5" in str(report)


@pytest.mark.exhaustive
def test_the_same_processes_are_healthy_once_they_join(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_LIST", "here")
    status, log, report = run_job(tmp_path, TRAINER)
    assert (status, log.count("hosts 2"), "allranks" in log) == (0, 2, False)
    assert str(report).startswith("no divergence") and "note" not in str(report)


@pytest.mark.exhaustive
def test_a_job_that_goes_on_hears_of_it_while_it_runs(tmp_path):
    waits = "import time\nwhile 'never joined' not in open('log').read():\n    time.sleep(0.1)\n"
    status, _, report = run_job(tmp_path, TRAINER + waits)
    assert (status, report.cause) == (0, "mismatch")


@pytest.mark.exhaustive
def test_an_error_of_initialize_that_is_swallowed(tmp_path):
    source = """
    import jax
    try:
        jax.distributed.initialize(cluster_detection_method="deactivate")  # HERE
    except ValueError:
        pass
    jax.numpy.ones(1)
    """
    _, log, report = run_job(tmp_path, source)
    assert report.cause == "mismatch" and is_marked(tmp_path, report), str(report)
    assert "goes on after initialize has failed" in log


@pytest.mark.exhaustive
def test_a_sweep_over_the_launcher_s_rank_gets_only_a_note(tmp_path):
    status, log, report = run_job(tmp_path, TRAINER + "rate = [0.1, 0.01][int(os.environ['PMI_RANK'])]\nprint(rate)")
    assert (status, report.cause, "allranks" in log) == (0, "none", False)
    assert "does not decide" in str(report) and "may get work of its own" in str(report)


@pytest.mark.exhaustive
def test_a_sweep_over_arguments_gets_only_a_note(tmp_path):
    command = [*mpiexec(1), *record(), "0.1", ":", "-n", "1", *record(), "0.01"]
    status, log, report = run_job(tmp_path, TRAINER, [command])
    assert (status, report.cause, "allranks" in log) == (0, "none", False)
    assert "their arguments differ" in str(report)


@pytest.mark.exhaustive
def test_a_sweep_over_a_wrapper_s_variable_gets_only_a_note(tmp_path):
    wrapper = ["sh", "-c", 'SEED=$PMI_RANK exec "$@"', "sh"]
    status, log, report = run_job(tmp_path, TRAINER, [[*mpiexec(2), *wrapper, *record()]])
    assert (status, report.cause, "allranks" in log) == (0, "none", False)
    assert "environment variables or working directories differ" in str(report)


@pytest.mark.exhaustive
def test_without_a_shared_folder_the_log_gets_a_note(tmp_path):
    other = [word.replace("trace", "elsewhere") for word in record()]
    _, log, _ = run_job(tmp_path, TRAINER, [[*mpiexec(1), *record(), ":", "-n", "1", *other]])
    assert "no finding, but the processes never joined one JAX job" in log


@pytest.mark.exhaustive
def test_one_process_that_goes_on_alone_is_absent(tmp_path):
    source = """
    import os, time, jax, cluster
    if os.environ["PMI_RANK"] == "0":
        cluster.join()
    jax.numpy.ones(1)
    time.sleep(600)
    """
    _, _, report = run_job(tmp_path, source, flags=("--abort", "--timeout", 4))
    assert (report.cause, report.culprits) == ("absent", [1])
    assert "started JAX without it" in str(report)


# A backend that comes before initialize

EARLY = """
import jax, cluster
def scaled(x, mean=jax.numpy.ones(3)):  # HERE
    return x - mean
cluster.join()
"""


def test_under_run_a_backend_before_initialize_fails_at_the_line_that_started_it(tmp_path):
    (tmp_path / "job.py").write_text(
        EARLY.replace(", cluster", "").replace("cluster.join", "jax.distributed.initialize")
    )
    report = run_script(tmp_path / "job.py", 2)
    assert (report.cause, report.culprits) == ("error", []) and is_marked(tmp_path, report), str(report)
    assert "must be called before any JAX" in report.summary


@pytest.mark.exhaustive
def test_under_record_it_is_the_same_and_no_word_of_processes_that_never_joined(tmp_path):
    _, log, report = run_job(tmp_path, EARLY)
    assert "started JAX's backend  job.py:3" in log
    assert (report.cause, report.culprits) == ("error", []) and is_marked(tmp_path, report), str(report)
    assert "never joined" not in str(report)


# Children

LOADER = """
import multiprocessing, jax
from jax.experimental.multihost_utils import sync_global_devices
import cluster
{on_import}
def load(queue):
    queue.put(1)
if __name__ == "__main__":
    {in_main}
    if jax.process_index() == {rank}:
        spawn = multiprocessing.get_context("spawn")
        queue = spawn.Queue()
        spawn.Process(target=load, args=(queue,), daemon=True).start()
        queue.get()
    sync_global_devices("step")
"""


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_spawned_worker_that_joins_again_makes_its_parent_the_culprit(tmp_path, rank):
    source = LOADER.format(on_import="cluster.join()", in_main="", rank=rank)
    report = first_finding(tmp_path, source)
    assert (report.cause, report.culprits) == ("mismatch", [rank]), str(report)
    assert f"a child process of rank {rank}" in report.summary
    assert report.site == (str(tmp_path / "cluster.py"), 5)


@pytest.mark.exhaustive
def test_the_worker_is_harmless_once_initialize_is_under_the_main_guard(tmp_path):
    status, _, report = run_job(tmp_path, LOADER.format(on_import="", in_main="cluster.join()", rank=1))
    assert (status, report.cause) == (0, "none") and "note" not in str(report)


@pytest.mark.exhaustive
def test_under_run_the_worker_is_found_too(tmp_path):
    arguments = f"'{free_address()}', 2, 1, cluster_detection_method='deactivate'"
    source = LOADER.format(on_import=f"jax.distributed.initialize({arguments})", in_main="", rank=1)
    (tmp_path / "job.py").write_text(source.replace("import cluster", ""))
    report = run_script(tmp_path / "job.py", 2, timeout=4)
    assert (report.cause, report.culprits) == ("mismatch", [1]), str(report)


@pytest.mark.exhaustive
def test_a_forked_worker_that_joins_too(tmp_path):
    source = """
    import os, time, jax, cluster
    if os.environ["PMI_RANK"] == "1" and os.fork() == 0:
        while not os.path.exists("joined"):
            time.sleep(0.1)
    cluster.join()
    open("joined", "w").close()
    time.sleep(600)
    """
    report = first_finding(tmp_path, source)
    assert (report.cause, report.culprits) == ("mismatch", [1]), str(report)
    assert "not in its workers" in str(report)


# CPUs in place of GPUs

# The host seems to have a GPU. Its backend fails on some ranks, and on the others waits for all, as CUDA's does.
WITH_A_GPU = """
import jax, cluster
from jax._src import distributed, hardware_utils, xla_bridge
def start_cuda():
    if distributed.global_state.process_id in {broken}:
        raise RuntimeError("CUDA driver version is insufficient")
    distributed.global_state.client.blocking_key_value_get("cuda:local_topology/cuda/1", 2000)
hardware_utils.has_visible_nvidia_gpu = lambda: True
del xla_bridge._backend_factories["tpu"]
jax.config.update("jax_platforms", {platforms!r})
cluster.join()
is_quiet = distributed.global_state.process_id in {broken}
xla_bridge.register_backend_factory("cuda", start_cuda, priority=200, fail_quietly=is_quiet)
jax.devices()
"""


@pytest.mark.exhaustive
def test_a_job_that_falls_back_to_cpus_is_said_to_in_its_trace_and_in_its_log(tmp_path):
    _, _, report = run_job(tmp_path, WITH_A_GPU.format(broken=[0, 1], platforms=""))
    assert report.cause == "none"
    assert "JAX fell back to CPUs on ranks 0-1" in str(report) and "driver version is insufficient" in str(report)
    assert "JAX fell back to CPUs" in allranks.load(tmp_path / "log").summary


@pytest.mark.exhaustive
def test_the_rank_that_alone_falls_back_is_the_culprit(tmp_path):
    _, _, report = run_job(tmp_path, WITH_A_GPU.format(broken=[1], platforms=""))
    assert (report.cause, report.culprits) == ("mismatch", [1]), str(report)
    assert "rank 1 fell back to CPUs" in report.summary


@pytest.mark.exhaustive
def test_cpus_that_were_asked_for_get_no_note(tmp_path):
    _, _, report = run_job(tmp_path, WITH_A_GPU.format(broken=[0, 1], platforms="cpu"))
    assert report.cause == "none" and "note" not in str(report)

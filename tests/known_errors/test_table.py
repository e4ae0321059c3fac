"""Entries that need hardware, other versions or minutes, on texts after their sources; and look-alikes."""

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs.reader import read_logs
from allranks.runtimes.known_errors import KNOWN_ERRORS, recognise
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Message
from allranks.trace.records import State
from tests.known_errors import programs
from tests.made_up import EPOCH, Job

ADVICE = {known.name: known.advice for known in KNOWN_ERRORS}
XLA = "jax.errors.JaxRuntimeError: "
NCCL = (
    XLA + "INTERNAL: NCCL operation ncclCommInitRankConfig(&comm) failed: {} (run with NCCL_DEBUG=WARN for details). "
    "Last NCCL warning(error) log entry (may be unrelated) '{}'."
)
NO_SHARED_MEMORY = "Error while creating shared memory segment /dev/shm/nccl-Ab12Cd (size 9637888)"
PICKLING = 'File "mpi4py/MPI/msgpickle.pxi", line 147, in mpi4py.MPI.PyMPI_gather'
MPI = "mpi4py.MPI.Exception: "
FILE_SIZES = """RuntimeError: Unable to flush file (MPI_File_set_size failed: 'Invalid argument, error stack:
internal_File_set_size(7291): MPI_File_set_size(file=0x562e44377a50, size=2304) failed
MPIR_File_set_size_impl(980): Inconsistent arguments to collective routine ')"""
CONNECT = XLA + "DEADLINE_EXCEEDED: Connect() timed out after 5m with 9 attempts. Most recent failure was: "
UNREACHED = CONNECT + "UNAVAILABLE: failed to connect to all addresses"
WAITED = CONNECT + "DEADLINE_EXCEEDED: Deadline Exceeded"
# An entry's name, the end of a traceback, and perhaps its innermost frame.
WRITTEN = [
    ("gloo_cannot_resolve_host", "RuntimeError: Unable to initialize backend 'cpu': [enforce fail at "
     "external/gloo/gloo/transport/tcp/device.cc:99] rp != nullptr. Unable to find address for: node7"),
    ("gloo_dials_loopback", XLA + "UNKNOWN: Gloo context initialization failed: [external/gloo/gloo/transport/tcp/"
     "pair.cc:144] SO_ERROR: Connection refused, remote=[127.0.1.1]:4051"),
    ("gloo_first_collective_timed_out", XLA + "FAILED_PRECONDITION: Gloo context initialization failed: "
     "DEADLINE_EXCEEDED: GetKeyValue() timed out with key: cpu:gloo/0,2048/1 and duration: 30s"),
    ("nccl_gpu_used_twice", NCCL.format("invalid usage", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA")),
    ("nccl_no_shared_memory", NCCL.format("unhandled system error", NO_SHARED_MEMORY)),
    ("nccl_no_interface", NCCL.format("internal error", "Bootstrap : no socket interface found")),
    ("nccl_cannot_pin_memory", NCCL.format("", "Call to ibv_reg_mr failed with error Cannot allocate memory")),
    ("nccl_no_device_memory", NCCL.format("unhandled cuda error", "Cuda failure 2 'out of memory'")),
    ("nccl_is_missing", NCCL.format("Unable to load NCCL library. Multi-GPU collectives will not work.", "")),
    ("no_threads", "RuntimeError: Resource temporarily unavailable",
     'File "/env/site-packages/jax/_src/xla_bridge.py", line 350, in make_cpu_client'),
    ("no_device_memory", XLA + "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes."),
    ("same_process_id", XLA + "ABORTED: 1 unexpectedly tried to connect with a different incarnation."),
    ("peer_without_backend", "RuntimeError: Unable to initialize backend 'cuda': INTERNAL: Getting local topologies "
     "failed: Error 1: GetKeyValue() timed out with key: cuda:local_topology/cuda/1 and duration: 2m"),
    ("peer_without_backend", "RuntimeError: Unable to initialize backend 'cuda': DEADLINE_EXCEEDED: GetKeyValue() "
     "timed out with key: cuda:global_topology/cuda and duration: 5m"),
    ("tpu_in_use", "RuntimeError: Unable to initialize backend 'tpu': ABORTED: libtpu.so is already in use by process "
     "with pid 4711. Not attempting to load libtpu.so in this process."),
    ("coordinator_unreached", UNREACHED),
    ("job_incomplete", WAITED),
    ("tpu_slice_incomplete", "RuntimeError: Unable to initialize backend 'tpu': DEADLINE_EXCEEDED: TPU initialization "
     "failed: Failed to connect to 10.0.0.2:8471"),
    ("no_such_gpu", "RuntimeError: Unable to initialize backend 'cuda': INTERNAL: no supported devices found for "
     "platform CUDA (you may need to uninstall the failing plugin package, or set JAX_PLATFORMS=cpu to skip this.)"),
    ("cuda_did_not_start", "RuntimeError: Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU."),
    ("tpu_in_use", "RuntimeError: Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process "
     "with pid 4711. Not attempting to load libtpu.so in this process."),
    ("tpu_did_not_start", "RuntimeError: Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so"),
    ("global_array_to_own_device", "ValueError: device_put's first argument must be a fully addressable array, but"),
    ("indivisible_axis", "ValueError: One of device_put args was given the sharding of NamedSharding(), which implies "
     "that the global size of its dimension 0 should be divisible by 2, but it is equal to 3 (full shape: (3,))"),
    ("pmap_over_all_devices", "ValueError: On multi-host platforms, the input to pmapped functions must have leading "
     "axis size equal to the number of local devices if no `devices` argument is specified."),
    ("device_put_of_unequal_values", "AssertionError: int passed to device_put is not the same on each process."),
    ("barrier_names_differ", "AssertionError: sync_global_devices name mismatch ('save')"),
    ("checkpoint_folder_not_shared", "ValueError: [process_index=1] Timed out waiting for array_metadatas base "
     "directory creation: /tmp/run/7.orbax-checkpoint-tmp/array_metadatas. timeout=600 seconds."),
    ("checkpoint_from_other_devices", "ValueError: The available devices are different from the devices used to save "
     "the checkpoint.  Please restore checkpoint by passing new shardings for target devices."),
    ("checkpoint_barrier_timed_out", "TimeoutError: Timed out while waiting for async_write_complete barrier."),
    ("object_over_2_gib", "OverflowError: integer 2277326910 does not fit in 'int'", PICKLING),
    ("object_over_2_gib", MPI + "MPI_ERR_ARG: invalid argument of some other kind", PICKLING),
    ("irecv_buffer_too_small", MPI + "MPI_ERR_TRUNCATE: message truncated", PICKLING.replace("gather", "wait")),
    ("grid_does_not_fit", MPI + "MPI_ERR_ARG: invalid argument of some other kind",
     'File "mpi4py/MPI/Comm.pyx", line 1319, in mpi4py.MPI.Intracomm.Create_cart'),
    ("ranks_disagree_on_file", FILE_SIZES),
    ("ranks_disagree_on_file", MPI + "MPI_ERR_NOT_SAME: objects are not identical"),
    ("one_buffer_for_both", MPI + "MPI_ERR_BUFFER: invalid buffer pointer",
     'File "src/mpi4py/MPI.src/Comm.pyx", line 1115, in mpi4py.MPI.Comm.Allreduce'),
    ("no_such_rank", MPI + "MPI_ERR_RANK: invalid rank"),
    ("null_communicator", MPI + "MPI_ERR_COMM: invalid communicator"),
]  # fmt: skip


def advice_on_log(folder, exception, *library_frames):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    main()"]
    lines += [f"  {frame}" for frame in library_frames]
    (folder / "job.log").write_text("\n".join([*lines, exception, ""]))
    return diagnose(read_logs([folder / "job.log"])).findings[0].advice


@pytest.mark.parametrize("written", WRITTEN, ids=lambda written: written[0])
def test_an_error_in_a_log_gets_its_entry(tmp_path, written):
    name, *traceback = written
    assert advice_on_log(tmp_path, *traceback) == ADVICE[name]


@pytest.mark.parametrize(
    ("errors", "cause", "culprits"),
    [
        ({0: WAITED, 1: WAITED, 2: UNREACHED, 3: UNREACHED}, "absent", (2, 3)),
        ({1: UNREACHED, 2: UNREACHED}, "absent", ()),
        ({0: WAITED, 1: WAITED}, "absent", ()),
        ({1: UNREACHED, 0: "KeyError: 'HEAD'"}, "error", (0,)),
    ],
)
def test_ranks_that_cannot_reach_the_coordinator_are_blamed_only_if_others_did(tmp_path, errors, cause, culprits):
    lines = []
    for rank, error in errors.items():
        traceback = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', error]
        lines += [f"{rank}: {line}\n" for line in traceback]
    (tmp_path / "job.log").write_text("".join(lines))
    finding = diagnose(read_logs([tmp_path / "job.log"])).findings[0]
    assert (finding.cause, finding.culprits) == (cause, culprits)


def test_every_entry_has_a_test():
    provoked = [programs.DEVICE_PUT, *programs.JAX, *programs.ORBAX, *programs.MPI, *programs.STARTING]
    provoked += [program for _, program in programs.FATAL]
    with_tests_of_their_own = {"coordinator_port_taken"}
    tested = {program.error for program in provoked} | {written[0] for written in WRITTEN} | with_tests_of_their_own
    assert tested == set(ADVICE) and len(ADVICE) == len(KNOWN_ERRORS)


USER = Frame("train.py", 3, "main", "    step(x)")
PMAP = Frame("/env/jax/_src/pmap.py", 319, "wrapped", user=False)
SQUEEZE = "cannot select an axis to squeeze out which has size not equal to one"


@pytest.mark.parametrize(
    ("kind", "message", "frames"),
    [
        ("BlockingIOError", "[Errno 11] Resource temporarily unavailable", [USER]),
        ("ValueError", "ndarray is not contiguous", [USER]),
        ("ValueError", "expecting 3 items, got 2", [USER]),
        ("ValueError", "Destination /data/out already exists.", [USER]),
        ("TypeError", "cannot pickle '_thread.lock' object", [USER]),
        ("MemoryError", "Unable to allocate 8 GiB", [USER]),
        ("IndexError", "list index out of range", [USER]),
        ("ValueError", SQUEEZE, [USER, PMAP, USER]),  # in the user's function that pmap runs
        ("ValueError", "Checkpoint path should be absolute", [Frame("train.py", 3, "", "  if bad: raise ValueError(")]),
        ("JaxRuntimeError", NCCL.format("remote process exited", NO_SHARED_MEMORY), [USER]),
        ("RuntimeError", "Unable to initialize backend 'cuda': UNAVAILABLE: the coordination service has gone", [USER]),
        ("RuntimeError", "Unable to initialize backend 'cuda': UNAVAILABLE: Socket closed", [USER]),
        ("", "INFO:jax._src.xla_bridge:Unable to initialize backend 'rocm': module has no attribute", []),
        ("", "INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so", []),
        ("JaxRuntimeError", "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating", [USER]),
        ("ValueError", "If the Array has no addressable shards, `dtype` must be provided", [USER]),
        ("NotImplementedError", "Cannot reshard an input that is not fully addressable", [PMAP, USER]),
    ],
)
def test_an_error_that_only_looks_alike_is_not_known(kind, message, frames):
    assert recognise(message, raised_as=kind, frames=frames) is None


@pytest.mark.parametrize("code", ["step(x)  # careful: raise the limit", "assert step(x) < 1"])
def test_the_error_of_a_call_is_not_the_program_s_own(code):
    frame = Frame("train.py", 3, "main", code)
    assert recognise("Checkpoint path should be absolute", raised_as="ValueError", frames=[frame])


def finding_of(job):
    return diagnose(job.cell()).findings[0]


def test_a_rank_s_own_trouble_with_nccl_is_the_cause_of_its_peer_s():
    job = Job(2).raises([0], "JaxRuntimeError", NCCL.format("remote process exited", ""))
    finding = finding_of(job.raises([1], "JaxRuntimeError", NCCL.format("unhandled system error", NO_SHARED_MEMORY)))
    assert (finding.culprits, finding.advice) == ((1,), ADVICE["nccl_no_shared_memory"])


def test_a_known_echo_is_blamed_on_the_rank_that_it_waited_for():
    job = Job(2).raises([0], "TimeoutError", "Timed out while waiting for async_write_complete barrier.")
    finding = finding_of(job.raises([1], "OSError", "Disk quota exceeded"))
    assert finding.culprits == (1,) and finding.advice.startswith("Look at what is different on rank 1")


def test_mpich_s_error_stack_is_shown_by_its_reason_and_once_for_all_ranks():
    job = Job(2)
    for rank in job.all:
        job.raises([rank], "Exception", f"Invalid tag, error stack:\nSend(3): {rank} failed\nSend(2): too large")
    finding = finding_of(job)
    assert finding.summary == "ranks 0-1 raised Exception: Invalid tag: too large"
    assert not any("The message on" in detail for detail in finding.details)


def test_each_of_two_errors_gets_its_own_advice():
    job = Job(3).raises([0], "ValueError", "Checkpoint path should be absolute. Got a").raises([1, 2], "KeyError", "a")
    assert finding_of(job).advice == f"On rank 0: {ADVICE['checkpoint_path_is_relative']}"


@pytest.mark.parametrize(("seconds_before", "is_known"), [(1, True), (600, False)])
def test_a_death_is_explained_only_by_its_last_words(seconds_before, is_known):
    text = "F0102 env.cc:84] Check failed: ret == 0 Thread tf_XLA creation via pthread_create() failed."
    job = (
        Job(2).end([0]).dies([1], "killed by SIGABRT", after=seconds_before).set([1], messages=(Message(EPOCH, text),))
    )
    assert (finding_of(job).advice == ADVICE["no_threads"]) == is_known


def test_ranks_that_wait_on_different_lines_are_not_put_on_one():
    job = Job(3).mpi([0], line=4, state=State.ENTERED).mpi([1], line=7, state=State.ENTERED).raises([2])
    assert "Ranks 0-1 wait for it. That only follows" in finding_of(job).advice


def test_an_unknown_error_gets_what_is_known_of_the_other_ranks():
    advice = finding_of(Job(3).launch([0], state=State.ENTERED).raises([1])).advice
    assert "different on rank 1" in advice and "Rank 0 waits for it at train.py:1" in advice
    assert "does not show whether rank 2 would have raised it too" in advice

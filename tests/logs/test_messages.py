"""What runtimes print or raise means the same to agents, in traces and in logs."""

import pytest

from allranks.diagnosis.state.activity import lost_its_peer
from allranks.runtimes.messages import Role, classify, standing
from allranks.trace.cell import NO_EVENTS, RankCell
from allranks.trace.entries.cells import Error, Return
from tests.logs.conftest import outcome


def warning(thread, subject="all reduce"):
    return (
        f"E0102 06:30:01.5  {thread} rendezvous.cc:116] [id={thread}] This thread has been waiting for `{subject}` "
        "for 20 seconds and may be stuck. Expected 4 threads to join the rendezvous"
    )


def withdrawal(thread, subject="all reduce"):
    return f"E0102 06:30:09.1  {thread} rendezvous.cc:140] [id={thread}] This thread is unstuck waiting for `{subject}`"


OLD_WARNING = "2024-01-02 06:30:01: E rendezvous.cc:31] This thread has been waiting for 10 seconds and may be stuck:"
OLD_WITHDRAWAL = "2024-01-02 06:30:09: E rendezvous.cc:36] Thread is unstuck! Warning above was a false-positive."
TIMEOUT = "F0102 06:31:01.5  7 rendezvous.cc:127] [id=7] Termination timeout for `all reduce` of 40 seconds exceeded."


@pytest.mark.parametrize(
    "line",
    [
        warning(7),
        withdrawal(7),
        OLD_WARNING,
        OLD_WITHDRAWAL,
        TIMEOUT,
        "node1:12:34 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer",
        "INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled system error",
        "failed to synchronize the stream: CUDA_ERROR_ILLEGAL_ADDRESS",
        "Failed to launch ROCm kernel: HIP_ERROR_IllegalAddress",
        "rocdevice.cpp:2992: Callback: Queue aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        "Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f",
        "real_program_continuator.cc:1331] 0x1x0_TC0: *** Halt is unexpected, all pending programs will fail.",
        "INTERNAL: Core halted unexpectedly: INTERNAL: Accelerator device halted prematurely",
        "Megascale detects a hang but cannot determine the root cause.",
        "F0102 06:31:01.5  7 hang_watchdog.cc:60] XLA GPU execution failed to finish in 5m",
        "E0102 06:31:01.5  7 a.cc:1] The following tasks are unhealthy (stopped sending heartbeats):",
    ],
)
def test_warnings_of_xla_and_errors_of_gpu_libraries_are_runtime_messages(line):
    assert classify(line).is_below_jax


@pytest.mark.parametrize(
    "line",
    [
        "the optimiser may be stuck in a local minimum",
        "node1:12:34 [0] NCCL INFO Using network IB",
        "node1:12:34 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
        "E cuda_driver.cc:266] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected",
        "I cuda_executor.cc:1] failed to allocate 59.3GiB (6 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_what_healthy_jobs_print_is_no_runtime_message(line):
    assert classify(line).role is None


def test_a_withdrawal_takes_back_only_the_warning_of_its_own_thread():
    assert standing([warning(1), warning(2), "step 3", withdrawal(1)]) == [warning(2)]
    assert standing([warning(1, "clique"), withdrawal(1)]) == [warning(1, "clique")]


def test_a_withdrawal_that_names_nothing_takes_back_one_earlier_warning():
    assert standing([OLD_WITHDRAWAL, OLD_WARNING, OLD_WARNING, TIMEOUT, OLD_WITHDRAWAL]) == [OLD_WARNING, TIMEOUT]


def test_a_withdrawal_whose_own_warning_is_lost_takes_back_another_for_the_same_rendezvous():
    assert standing([warning(1), warning(2, "clique"), withdrawal(3)]) == [warning(2, "clique")]


@pytest.mark.parametrize(
    ("exception", "message", "is_echo"),
    [
        ("JaxRuntimeError", "UNAVAILABLE: Socket closed", True),
        ("JaxRuntimeError", "UNKNOWN: Connection refused", True),
        ("ValueError", "UNKNOWN: Gloo all-reduce failed: Connection closed by peer", True),
        ("CheckpointError", "could not save: Barrier timed out", True),
        ("ConnectionError", "UNAVAILABLE: Socket closed", False),
        ("RuntimeError", "the download failed: Connection reset by peer", False),
        ("FileNotFoundError", "/data/gloo/weights.npy", False),
        ("JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory", False),
    ],
)
def test_a_trace_and_a_log_agree_on_whether_an_exception_is_the_loss_of_a_peer(read, exception, message, is_echo):
    traced = RankCell(1, NO_EVENTS, now=0, returned=Return(1, 0, Error(exception, message)))
    assert lost_its_peer(traced) == is_echo

    lines = ["Traceback (most recent call last):", 'File "train.py", line 3, in <module>', f"{exception}: {message}"]
    cause, culprits = outcome(read([f"1: {line}" for line in lines]))
    assert cause != "none"
    assert (culprits == []) == is_echo


@pytest.mark.parametrize(
    ("line", "role", "ranks"),
    [
        ("Task /job:jax_worker/replica:0/task:12 heartbeat timeout.", Role.ECHO, {12}),
        ("3 unexpectedly tried to connect with a different incarnation.", Role.LOSS, {3}),
        ("F0102 06:31:01.5  7 client.h:80] Terminating process because the service detected errors", Role.ECHO, set()),
        ("F0102 06:31:01.5  7 shape.cc:80] Check failed: rank > 0", Role.LOSS, set()),
        (warning(7), Role.WARNING, set()),
    ],
)
def test_a_line_has_a_role_and_may_name_ranks(line, role, ranks):
    meaning = classify(line)
    assert (meaning.role, meaning.ranks) == (role, ranks)

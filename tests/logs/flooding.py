"""Endless logs of a program that prints an error for each bad sample or failed attempt, and goes on."""

import itertools
import random

KINDS = (
    "identical", "varied", "labelled", "with timestamps", "interleaved", "at the top", "skipped", "without frames",
    "retried", "beside NCCL's lines", "raised by NCCL", "NCCL's warnings", "CUDA's errors",
)  # fmt: skip
CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]
_NCCL_FAILED = (
    "jax.errors.JaxRuntimeError: INTERNAL: NCCL operation ncclAllReduce(send_buffer, recv_buffer, count) failed: "
    "unhandled system error (run with NCCL_DEBUG=INFO for details)."
)


def flood(kind, ranks=16, seed=0):
    """Yield the lines of one or a few exceptions at a time. Each rank reports a step now and then."""
    rng = random.Random(seed)
    for number in itertools.count():
        yield _burst(kind, rng, ranks, number)
        if number % 10 == 9 and kind != "skipped":
            yield [f"{rank}: step {number // 10} loss 0.{number}" for rank in range(ranks)]


def printed(frames, exception):
    lines = ["Traceback (most recent call last):"]
    for file, line, function in frames:
        lines += [f'  File "/home/me/project/{file}", line {line}, in {function}', "    return decode(sample, options)"]
    return [*lines, exception]


def labelled(rank, lines):
    return [f"{rank}: {line}" for line in lines]


def _burst(kind, rng, ranks, number):
    rank = rng.randrange(ranks)
    match kind:
        case "identical":
            return printed([("data.py", 31, "load"), ("data.py", 12, "parse")], "ValueError: bad sample")
        case "varied":
            return _varied(rng)
        case "labelled":
            return labelled(rank, _varied(rng))
        case "with timestamps":
            return [f"[{rank}] 2025-01-02 03:04:05,{rng.randrange(1000):03} {line}" for line in _varied(rng)]
        case "interleaved":
            turns = itertools.zip_longest(*(labelled(rank, _varied(rng)) for rank in rng.sample(range(ranks), 3)))
            return [line for line in itertools.chain(*turns) if line]
        case "at the top":
            return labelled(rank, printed([("train.py", 70, "<module>"), *_frames(rng)], _exception(rng)))
        case "skipped":
            lines = printed([("train.py", 70, "<module>"), *_frames(rng)], _exception(rng))
            return labelled(rank, [f"could not read sample {number}, skipping", *lines])
        case "without frames":
            return labelled(rank, [_exception(rng)] * 3)
        case "retried":
            lost = f"RuntimeError: Gloo all-reduce failed: Connection reset by peer [10.0.0.{rank}]:{number}"
            return labelled(rank, printed([("train.py", 31, "retry"), ("train.py", 12, "reduce")], lost))
        case "beside NCCL's lines":
            return labelled(rank, [f"n1:12:34 [0] NCCL INFO comm {rng.getrandbits(40):#x} is ready", *_varied(rng)])
        case "raised by NCCL":
            warning = f"socketStartConnect: Connect to 10.0.0.9<{number}> failed : Software caused connection abort"
            lost = f"{_NCCL_FAILED} Last NCCL warning(error) log entry (may be unrelated) '{warning}'."
            lines = printed([("train.py", 31, "retry"), ("train.py", 12, "reduce")], lost)
            return labelled(rank, [f"n1:12:34 [0] misc/socket.cc:484 NCCL WARN {warning}", *lines])
        case "NCCL's warnings":
            warning = f"NET/IB : Got completion from peer 10.0.0.9<{number}> with status=12 opcode=0 vendor err 129"
            return labelled(rank, ["", f"n{rank}:12:34 [0] transport/net_ib.cc:1696 NCCL WARN {warning}"])
        case "CUDA's errors":
            error = f"could not free device memory at {rng.getrandbits(40):#x}: CUDA_ERROR_ILLEGAL_ADDRESS"
            return labelled(rank, [f"E0102 03:04:05.{number % 10**6:06} 1234 cuda_executor.cc:1016] {error}"])


def _varied(rng):
    lines = printed(_frames(rng), _exception(rng))
    if rng.random() < 0.3:
        lines += CHAINED + printed(_frames(rng), _exception(rng))
    return lines


def _frames(rng):
    return [(f"part{each % 7}.py", 3 * each, f"read{each}") for each in rng.choices(range(1, 60), k=rng.randint(1, 8))]


def _exception(rng):
    kind = rng.choice(["ValueError", "OSError", "PIL.UnidentifiedImageError"])
    return f"{kind}: cannot identify image file '/data/{rng.getrandbits(64):x}.jpg'"

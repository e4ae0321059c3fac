"""Endless logs of a loader that prints an exception for each bad sample, and goes on."""

import itertools
import random

KINDS = (
    "identical", "varied", "labelled", "with timestamps", "interleaved", "at the top", "skipped", "without frames",
    "retried", "beside NCCL's lines",
)  # fmt: skip
CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]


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

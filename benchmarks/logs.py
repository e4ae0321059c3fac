"""What `allranks report` takes for large logs and for --perfetto, and how often a cut healthy log gives an alarm."""

import dataclasses
import functools
import itertools
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from allranks.report import load_all
from allranks.trace.last_state.lines import StateName, to_lines
from allranks.trace.records import CAPACITY
from benchmarks.measuring import duration, interleave, mebibytes, ratio, run_commands
from tests.logs.cuts import CUTS, REAL_HEALTHY, cut_logs
from tests.logs.flooding import KINDS, flood
from tests.made_up import EPOCH, Job
from tests.on_disk import write_cell

SIZE = 40_000_000  # bytes of each log
ROUNDS = 5
SEEDS = 100
SAMPLES = Path(__file__).parents[1] / "tests/logs/samples"
RAISED = "rank 99 raised KeyError"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        large_logs(Path(scratch, "job.log"))
        perfetto(Path(scratch))
        false_alarms(Path(scratch))


def report_on(path, *flags, status=1):
    return run_commands([[sys.executable, "-m", "allranks", "report", path, *flags]], status=status)


# Large logs


def large_logs(path):
    """Each ends in a real failure. The times include Python's start, which the first row shows."""
    path.write_text("".join(tracebacks([99])))
    report_on(path)
    print(f"one traceback: {duration(report_on(path).cpu)} of CPU")

    baseline = None
    for name, (lines, verdict) in kinds_of_log().items():
        with path.open("w") as file:
            file.writelines(lines)
        usage, size = report_on(path), path.stat().st_size
        assert usage.output.startswith(verdict), usage.output
        speed = size / usage.cpu
        baseline = baseline or speed
        cost = f"{duration(usage.cpu)} of CPU, {speed / 1e6:.0f} MB/s, {baseline / speed:.1f}x, {mebibytes(usage.peak)}"
        print(f"{name}, {size / 1e6:,.0f} MB: {cost}", flush=True)


def kinds_of_log():
    """The lines of each, and how its verdict begins. The first is the baseline."""
    bodies = {"training output": training()}
    for kind in KINDS:
        bodies[f"errors that the job outlives, {kind}"] = ("\n".join(lines) + "\n" for lines in flood(kind, ranks=8))
    bodies |= {"progress bars": progress_bars(), "NCCL's lines": nccl(), "an earlier job's last states": last_states()}
    end = [*itertools.islice(training(), 3), *tracebacks([99])]
    logs = {name: (itertools.chain(up_to(SIZE, lines), end), RAISED) for name, lines in bodies.items()}
    logs["calls of mpi4jax"] = calls(), "rank 7 has not reached"
    logs["tracebacks of 16,384 ranks"] = tracebacks(range(16_384)), "ranks 0-16383 raised KeyError"
    logs["more training output"] = itertools.chain(up_to(25 * SIZE, training()), end), RAISED
    return logs


def up_to(size, texts):
    for text in texts:
        yield text
        size -= len(text)
        if size <= 0:
            return


def training():
    for step in itertools.count():
        yield "".join(f"{rank}: 2025-01-02 03:04:05 step {step} loss 0.2345 lr 0.001 grad 1.25\n" for rank in range(8))


def progress_bars():
    for epoch in itertools.count():
        bars = (f"\r{done:3}%|{'█' * (done // 10):10}| {done}/100 [00:07<00:10, 9.{epoch}it/s]" for done in range(100))
        yield "".join(bars) + "\n"


def nccl():
    for call in itertools.count():
        yield f"n1:12:34 [{call % 4}] NCCL INFO AllReduce: opCount {call:x} sendbuff 0x7f00 count 1024 datatype 7\n"


def last_states():
    """Each is taken back, as when a slow job moves on."""
    for stamp in itertools.count(step=2):
        state = to_lines(StateName("0000000a", stamp % 64, stamp), random.Random(stamp).randbytes(2000))
        withdrawal = to_lines(StateName("0000000a", stamp % 64, stamp + 1), b"")
        yield "\n".join([*state, *withdrawal]) + "\n"


def calls():
    for step in range(50_000):
        for stage in ("with 144 items", "done with code 0 (1.00e-04s)"):
            yield "".join(f"r{rank} | {step:08} | MPI_Allreduce {stage}\n" for rank in range(8))
    yield from (f"r{rank} | lastcall | MPI_Allreduce with 144 items\n" for rank in range(7))
    yield "^C\n"


def tracebacks(ranks):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 40, in <module>', "    run()", "KeyError"]
    return (f"{rank}: {line}\n" for rank in ranks for line in lines)


# Perfetto


def perfetto(folder):
    cells = {
        "20,000 open requests": requests(20_000, 20_000),
        "a full ring of messages": requests(CAPACITY, 2),
        "a full ring of collectives": repeated(Job(2).mpi([0, 1]).end().cell(), CAPACITY, 1),
    }
    for name, cell in cells.items():
        trace = write_cell(folder / name, cell)
        variants = {
            "report": functools.partial(report_on, trace, status=0),
            "export": functools.partial(report_on, trace, "--perfetto", folder / "perfetto.json", status=0),
        }
        plain, exported = interleave(variants, ROUNDS).values()
        times = [usage.cpu for usage in exported], [usage.cpu for usage in plain]
        print(
            f"--perfetto, {name} on each of 2 ranks: {duration(statistics.median(times[0]))} of CPU, "
            f"{ratio(*times)} of report; {mebibytes(exported[0].peak)} against {mebibytes(plain[0].peak)}",
            flush=True,
        )


def requests(count, at_once):
    """Two ranks that exchange messages, each with a new tag."""
    cell = repeated(Job(2).send(0, 1).receive(0, 1).send(1, 0).receive(1, 0).end().cell(), count, at_once)
    for seen in cell.ranks.values():
        seen.events["tag"] = seen.events["seq"]
    return cell


def repeated(cell, count, at_once):
    """Repeat each rank's calls until there are `count`. So many are open at once, and they end in order."""
    number = np.arange(count)
    for rank, seen in cell.ranks.items():
        events = np.resize(seen.events, count)
        events["serial"], events["seq"] = number + 1, number // len(seen.events) + 1
        events["start"] = events["entered"] = EPOCH + 5_000 * number
        events["end"] = events["start"] + 5_000 * at_once
        cell.ranks[rank] = dataclasses.replace(seen, events=events, now=int(events["end"][-1]))
    return cell


# False alarms


def false_alarms(folder):
    for name, cut in CUTS.items():
        simulated = [is_alarm(files, folder) for _, _, files in cut_logs(cut, SEEDS)]
        real = [is_alarm(files, folder) for files in cut_real_logs(cut)]
        counts = f"{sum(real)} of {len(real)} real, {sum(simulated)} of {len(simulated)} simulated"
        print(f"false alarms, {name}: {counts}", flush=True)


def cut_real_logs(cut):
    for sample in REAL_HEALTHY:
        # Ranks write into each other's lines, and the cuts need one record to a line.
        text = re.sub(r"(?=r[0-9] \| \w{8} \| )", "\n", (SAMPLES / sample).read_text())
        lines = [line for line in text.splitlines() if "MPI_" in line]
        for seed in range(SEEDS):
            yield cut(lines, random.Random(seed))


def is_alarm(files, folder):
    paths = [folder / f"part{index}.log" for index in range(len(files))]
    for path, content in zip(paths, files):
        path.write_text(content if isinstance(content, str) else "\n".join(content) + "\n")
    return bool(load_all(paths).findings)

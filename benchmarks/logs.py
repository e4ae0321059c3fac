"""The time and memory that large logs take, and how often a healthy log that is cut gives an alarm."""

import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from allranks.report import load_all
from benchmarks.measuring import duration
from tests.logs.cuts import CUTS, REAL_HEALTHY, cut_logs

SEEDS = 100
SAMPLES = Path(__file__).parents[1] / "tests/logs/samples"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "job.log")
        for name, (lines, verdict) in {
            "training output": (training(), "rank 3 raised KeyError"),
            "calls of mpi4jax": (calls(), "rank 7 has not reached"),
            "tracebacks of 16,384 ranks": (tracebacks(range(16_384)), "ranks 0-16383 raised KeyError"),
        }.items():
            with path.open("w") as file:
                file.writelines(lines)
            print(f"{name}, {path.stat().st_size / 1e6:,.0f} MB: {cost(path, verdict)}", flush=True)
        false_alarms(Path(scratch))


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


def cost(path, verdict):
    with subprocess.Popen([sys.executable, "-m", "allranks", "report", path], stdout=subprocess.PIPE) as process:
        assert process.stdout.read().decode().startswith(verdict)
        usage = os.wait4(process.pid, 0)[2]
    return f"{duration(usage.ru_utime + usage.ru_stime)} of CPU, {usage.ru_maxrss >> 10} MiB"


def is_alarm(files, folder):
    paths = [folder / f"part{index}.log" for index in range(len(files))]
    for path, content in zip(paths, files):
        path.write_text(content if isinstance(content, str) else "\n".join(content) + "\n")
    return bool(load_all(paths).findings)


def training():
    for step in range(2_000_000):
        yield "".join(f"{rank}: 2025-01-02 03:04:05 step {step} loss 0.2345 lr 0.001 grad 1.25\n" for rank in range(8))
    yield from tracebacks([3])


def calls():
    for step in range(100_000):
        for stage in ("with 144 items", "done with code 0 (1.00e-04s)"):
            yield "".join(f"r{rank} | {step:08} | MPI_Allreduce {stage}\n" for rank in range(8))
    yield from (f"r{rank} | lastcall | MPI_Allreduce with 144 items\n" for rank in range(7))
    yield "^C\n"


def tracebacks(ranks):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 40, in <module>', "    run()", "KeyError"]
    return (f"{rank}: {line}\n" for rank in ranks for line in lines)

"""16,384 ranks with two full rings each. Ranks that did the same share their files, through hard links."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from allranks.trace import layout, records
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Begin
from allranks.trace.entries.process import Death, Settings, Stack, Thread
from allranks.trace.records import CAPACITY, Flag, Kind, State
from allranks.trace.storage import locate
from allranks.trace.tables import Operation, Source
from allranks.trace.writing.live import encode
from tests.made_up import EPOCH, MILLISECOND, Job
from tests.on_disk import ring_bytes, table_lines

SIZE, CULPRIT = 16_384, 9_001
LENGTH = 200_000  # collectives, so that each ring has wrapped three times
EARLY, LAST_SEEN = LENGTH - 60_000, LENGTH - 3_000
GOAL_SECONDS, GOAL_BYTES = 60, 2e9

# The cause and the position.
FAULTS = {
    "stall": ("blocked", LENGTH),
    "mismatch": ("mismatch", LENGTH),
    "crash": ("crash", None),
    "early divergence": ("mismatch", EARLY),
}
AGENT = """
import sys
from allranks.trace.storage import locate
from allranks.agent.to_storage.meeting.folder import FolderMeeting
from allranks.agent.to_storage.placement import RankPlace
from allranks.diagnosis.verdict import diagnose
from allranks.views.text import verdict_text
cell = FolderMeeting(RankPlace(locate(sys.argv[1]), 0, int(sys.argv[2]))).read_job()
print(verdict_text(cell, diagnose(cell)))
"""


def main():
    for fault in FAULTS:
        with tempfile.TemporaryDirectory() as scratch:
            trace, result = write(Path(scratch), fault), Path(scratch, "verdict.json")
            report = ["-m", "allranks", "report", trace, "--json", result]
            print(f"{fault}, {SIZE:,} ranks")
            text, seconds, peak = measure("allranks report", report)
            verdict = json.loads(result.read_text())
            [finding] = verdict["findings"]
            assert (finding["cause"], finding["position"]) == FAULTS[fault], text
            assert finding["culprits"] == [CULPRIT], text
            assert "could change" not in text, text
            agents_text, agents_seconds, agents_peak = measure("the agent", ["-c", AGENT, trace, str(SIZE)])
            assert agents_text == text
            assert max(seconds, agents_seconds) < GOAL_SECONDS
            assert max(peak, agents_peak) < GOAL_BYTES
            if fault != "early divergence":  # the views take as long for each
                continue
            views = ["--html", Path(scratch, "page.html"), "--perfetto", Path(scratch, "perfetto.json")]
            _, views_seconds, views_peak = measure("with --html and --perfetto", [*report, *views])
            assert views_peak < 2 * peak
            assert views_seconds < 5 * seconds


def measure(title, arguments):
    """Run a fresh interpreter. Return its output, its seconds and its peak memory."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        text = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds, peak = time.perf_counter() - began, usage.ru_maxrss * 1024
    cpu = usage.ru_utime + usage.ru_stime
    print(f"    {title}: {seconds:.1f} s, of CPU {cpu:.1f} s, {peak / 1e9:.2f} GB", flush=True)
    return text, seconds, peak


def write(scratch, fault):
    trace = scratch / "trace"
    layout.ensure_manifest(locate(trace), SIZE)
    for name, is_culprit in (("usual", False), ("odd", True)):
        (scratch / name).mkdir()
        for file, data in files_of(fault, is_culprit).items():
            (scratch / name / file).write_bytes(data)
    for rank in range(SIZE):
        (trace / f"rank-{rank}").mkdir()
        for file in (scratch / ("odd" if rank == CULPRIT else "usual")).iterdir():
            os.link(file, trace / f"rank-{rank}" / file.name)
    return trace


def files_of(fault, is_culprit, size=SIZE):
    """A loop of mpi4jax: each step launches a program that holds an Allreduce."""
    job = Job(1).add([0], Kind.PROGRAM, Operation("step"), flags=Flag.LAUNCH)
    for count in (4, 9):
        job.mpi([0], count=count, members=range(size), group="world", flags=Flag.IN_PROGRAM)
    program, usual, odd = job.cell().ranks[0].events
    lengths = {"stall": LENGTH - 1, "crash": LAST_SEEN} if is_culprit else {}
    programs, calls = (steps(record, lengths.get(fault, LENGTH)) for record in (program, usual))
    if is_culprit and FAULTS[fault][0] == "mismatch":
        for name in ("count", "signature"):
            calls[name][FAULTS[fault][1] - 1] = odd[name]
    chain = 0
    for row, signature in enumerate(calls["signature"].tolist()):
        calls["chain"][row], chain = chain, records.extend(chain, signature)
    if fault not in lengths:
        for events in (programs, calls):
            events["state"][-1], events["end"][-1] = State.ENTERED, 0

    now = EPOCH + (LENGTH + 400_000) * MILLISECOND
    frames = tuple(Frame(f"/lib/module{n}.py", n, f"function{n}", "    " + "x" * 60, n < 5) for n in range(50))
    status = [Begin(1, EPOCH, "train.py", timeout=300), Settings({f"option{n}": "x" * 20 for n in range(150)})]
    status += [Stack(now - n, (Thread("MainThread", True, frames),)) for n in (4, 3, 2, 1)]
    if is_culprit and fault == "crash":
        status[2:] = [Death(int(calls["end"][-1]), "killed by SIGKILL")]
    return {
        "host.ring": ring_bytes(programs, CAPACITY),
        "mpi.ring": ring_bytes(calls, CAPACITY),
        records.TABLES: table_lines(job.tables) + encode(Source("model.py", "x = f(x)\n" * 10_000)),
        records.STATUS: b"".join(map(encode, status)),
        records.CLOCK: b"%d\n" % now,
    }


def steps(record, length):
    events = np.repeat(np.array([record]), length)
    events["seq"] = np.arange(1, length + 1)
    for name in ("start", "entered", "end"):
        events[name] += np.arange(length) * MILLISECOND
    return events

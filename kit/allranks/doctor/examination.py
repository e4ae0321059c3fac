"""Try every kind of collective, from the smallest set-up upwards, and stop at the first that fails."""

from __future__ import annotations

import itertools
from importlib import resources
from typing import NamedTuple

from allranks.cluster.output.screens import Silent
from allranks.cluster.session import Job, Session
from allranks.diagnosis.rules.programs import other_settings
from allranks.errors import AllranksError
from allranks.report import Report, evidence_of
from allranks.trace.ranges import alike, label
from allranks.views.text import counted, printable

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
DTYPES = ("float32", "float64")
SIZES = (16, 1 << 20)
_EVERY_COUNT_UP_TO = 16
_MOST_ERRORS = 4

_CHECK = resources.files(__package__).joinpath("check.py.txt").read_text()
_SCRIPT = """\
# Plain JAX. Start {size} of these: python reproduce.py RANK HOST:PORT, with RANK from 0 and HOST that of rank 0.
# Each process needs {devices}; on CPUs set JAX_NUM_CPU_DEVICES, on GPUs CUDA_VISIBLE_DEVICES.
import sys

import jax

jax.distributed.initialize(sys.argv[2], {size}, int(sys.argv[1]), coordinator_bind_address=sys.argv[2],
                           cluster_detection_method="deactivate")


{check}

check{arguments!r}
print("ok")
"""


class Setup(NamedTuple):
    kind: str
    dtype: str
    size: int
    devices: int

    def __str__(self) -> str:
        return f"{self.kind} of {self.size:,} {self.dtype} a device, over {counted(self.devices, 'device')}"


class Result(NamedTuple):
    healthy: bool
    text: str


def examine(session: Session, timeout: float) -> Result:
    ranks = session.ranks
    if ranks.options.runtime != "jax":
        raise AllranksError("The doctor tests JAX's own collectives. Start the ranks without --runtime mpi.")
    total = sum(int(description.split()[0]) for description in ranks.devices.values())
    counts = [n for n in range(min(2, total), total + 1) if n <= _EVERY_COUNT_UP_TO or n == total or n.bit_count() == 1]
    setups = [Setup(kind, dtype, size, n) for n, size, dtype, kind in itertools.product(counts, SIZES, DTYPES, KINDS)]
    for setup in setups:
        report = _try(session, setup, timeout)
        if report.findings:
            break
    cell = evidence_of(report)[0]
    known = next((seen.settings for seen in cell.ranks.values() if seen.settings), {})
    differences = other_settings(cell, sorted(cell.ranks))
    groups = alike(ranks.devices)
    lines = [
        ", ".join(f"{name} {known[name]}" for name in ("python", "jax", "jaxlib") if name in known),
        *(f"{label(group)}: {ranks.devices[group[0]]}" + " each" * (len(group) > 1) for group in groups),
        *(differences or ["Versions, options and flags are the same on all ranks."]),
    ]
    if not report.findings:
        reach = (
            f"2 to {total} devices" if total > 2 else "2 devices" if total == 2 else "one device, so nothing travelled"
        )
        lines.append(f"All {len(setups)} checks passed: {', '.join(KINDS)}; {' and '.join(DTYPES)}; {reach}.")
    else:
        devices = counted(total // ranks.size, "device")
        script = _SCRIPT.format(size=ranks.size, devices=devices, check=_CHECK, arguments=tuple(setup))
        errors = {rank: seen.error.message for rank, seen in cell.ranks.items() if seen.error}
        errors = {rank: message for rank, message in errors.items() if message not in report.summary}
        lines += [
            f"\nThe smallest set-up that fails, after {setups.index(setup)} that passed: {setup}.",
            f"It {'hangs' if report.cause == 'runtime' else 'fails'}: {report.summary}. {session.trouble()}".strip(),
            *(f"\nThe whole error on {label(group)}:\n{errors[group[0]]}" for group in alike(errors)[:_MOST_ERRORS]),
            f"\nThis script reproduces it without allranks:\n\n{script}",
        ]
    return Result(not (report.findings or differences or len(groups) > 1), printable("\n".join(lines)))


def _try(session: Session, setup: Setup, timeout: float) -> Report:
    # The leading underscore keeps the function out of the user's way.
    source = f"{_CHECK.replace('def check', 'def _check', 1)}\n_check{tuple(setup)!r}\n"
    session.start_cell(Job(source, "doctor", timeout=timeout), Silent())
    report = session.finish()
    if session.interrupted:
        raise AllranksError(f"The doctor was interrupted at: {setup}.")
    return report

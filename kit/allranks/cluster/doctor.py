"""The doctor: try every kind of collective, from the smallest set-up upwards, and stop at the first that fails."""

from __future__ import annotations

import itertools
from importlib import resources
from typing import NamedTuple

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Silent
from allranks.cluster.session import Session
from allranks.diagnosis.causes.circumstances import other_settings
from allranks.diagnosis.grouping import variants
from allranks.english import counted, label
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from allranks.report import Report, evidence_of
from allranks.trace.cause import Cause
from allranks.trace.cell import Cell
from allranks.views.text import printable

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
DTYPES = ("float32", "float64")
SIZES = (16, 1 << 20)
_EVERY_COUNT_UP_TO = 16
_MOST_ERRORS = 4

_CHECK = resources.files(__package__).joinpath("doctor_check.py.txt").read_text()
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
        return f"{self.kind} of {self.size:,} {self.dtype} per device, over {counted(self.devices, 'device')}"


class Examination(NamedTuple):
    healthy: bool
    text: str


def examine(session: Session, timeout: float) -> Examination:
    """Run each set-up as a cell of this session, in which a rank may wait for `timeout` seconds."""
    ranks = session.ranks
    if ranks.options.runtime != "jax":
        raise AllranksError("The doctor tests JAX's own collectives. Start the ranks without --runtime mpi.")
    total = sum(int(description.split()[0]) for description in ranks.devices.values())
    setups = _setups(total)
    for setup in setups:
        report = _try(session, setup, timeout)
        if report.findings:
            break

    cell, _ = evidence_of(report)
    lines = [_versions(cell)]
    groups = variants(ranks.devices)
    for group, description in groups:
        line = f"{label(group)}: {description}"
        if len(group) > 1:
            line += " each"
        lines.append(line)
    differences = other_settings(cell, sorted(cell.ranks))
    lines += differences or ["Versions, options and flags are the same on all ranks."]

    if report.findings:
        lines.append(f"\nThe smallest set-up that fails, after {setups.index(setup)} that passed: {setup}.")
        lines += _describe_failure(session, report)
        devices = counted(total // ranks.size, "device")
        script = _SCRIPT.format(size=ranks.size, devices=devices, check=_CHECK, arguments=tuple(setup))
        lines.append(f"\nThis script reproduces it without allranks:\n\n{script}")
    else:
        lines.append(f"All {len(setups)} checks passed: {', '.join(KINDS)}; {' and '.join(DTYPES)}; {_reach(total)}.")
    healthy = not (report.findings or differences or len(groups) > 1)
    return Examination(healthy, printable("\n".join(lines)))


def _versions(cell: Cell) -> str:
    """Name the versions of Python and JAX on the first rank that has told them."""
    for seen in cell.ranks.values():
        if known := seen.settings:
            return ", ".join(f"{name} {known[name]}" for name in ("python", "jax", "jaxlib") if name in known)
    return ""


def _setups(devices: int) -> list[Setup]:
    """List the set-ups from the smallest upwards: every small number of devices, then powers of two, and all."""
    setups = []
    for count in range(min(2, devices), devices + 1):
        is_power_of_two = count.bit_count() == 1
        if count <= _EVERY_COUNT_UP_TO or is_power_of_two or count == devices:
            for size, dtype, kind in itertools.product(SIZES, DTYPES, KINDS):
                setups.append(Setup(kind, dtype, size, count))
    return setups


def _reach(devices: int) -> str:
    if devices == 1:
        return "one device, so nothing travelled"
    if devices == 2:
        return "2 devices"
    return f"2 to {devices} devices"


def _describe_failure(session: Session, report: Report) -> list[str]:
    verb = "hangs" if report.cause == Cause.RUNTIME else "fails"
    lines = [f"It {verb}: {report.summary}. {session.trouble()}".strip()]
    errors = {}
    for rank, seen in evidence_of(report)[0].ranks.items():
        if seen.error and seen.error.message not in report.summary:
            errors[rank] = seen.error.message
    for group, message in variants(errors)[:_MOST_ERRORS]:
        lines.append(f"\nThe whole error on {label(group)}:\n{message}")
    return lines


def _try(session: Session, setup: Setup, timeout: float) -> Report:
    # The leading underscore keeps the function out of the user's way.
    source = f"{_CHECK.replace('def check', 'def _check', 1)}\n_check{tuple(setup)!r}\n"
    session.start_cell(Job(source, "doctor", Checks(timeout=timeout)), Silent())
    report = session.finish()
    if session.interrupted:
        raise AllranksError(f"The doctor was interrupted at: {setup}.")
    return report

"""`mismatch`: some processes of a job run on CPUs, and the others on accelerators, where they wait for those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, sides_doing
from allranks.diagnosis.grouping import first_value, only, variants, without
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.english import label
from allranks.runtimes.known_errors.starting import NO_CUDA, NO_TPU
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.startup import Backend


def backends(cell: Cell) -> dict[int, Backend]:
    return {rank: seen.backend for rank, seen in cell.ranks.items() if seen.backend}


def _unwanted_cpus(cell: Cell) -> dict[int, Backend]:
    """The members of a JAX job that have got CPUs without asking for them."""
    found = {}
    for rank, backend in backends(cell).items():
        if (backend.platform, backend.state) == ("cpu", "done") and backend.has_peers and not backend.is_cpu_wanted:
            found[rank] = backend
    return found


def split_jobs(evidence: Evidence) -> Iterator[Fault]:
    cell = evidence.cell
    on_cpus = _unwanted_cpus(cell)
    if not on_cpus:
        return
    others = {rank: backend for rank, backend in backends(cell).items() if backend.platform not in ("", "cpu")}
    fault = Fault(culprits=tuple(on_cpus), others=list(cell.ranks), site=innermost_of_user(first_value(on_cpus).frames))
    if any(_has_accelerator(cell.ranks[rank], backend) for rank, backend in others.items()):
        yield fault
        return
    # Every process tries each platform, so one that is merely at it may yet fall back too.
    starting = {rank: backend for rank, backend in others.items() if backend.state == "entered"}
    if starting:
        fault.waited = max(cell.ranks[rank].seconds_since(backend.time) for rank, backend in starting.items())
        yield fault


def _has_accelerator(seen: RankCell, backend: Backend) -> bool:
    """Whether its backend has started, or has come as far as to wait for its peers'."""
    if backend.state == "failed":
        return lost_its_peer(seen)
    return backend.state == "done"


def reasons(on_cpus: Mapping[int, Backend]) -> Iterator[str]:
    """A sentence for each reason for which ranks have no accelerator."""
    for ranks, backend in variants(on_cpus, lambda backend: (backend.unused, backend.reason))[:2]:
        if not backend.unused:
            yield f"JAX sees no accelerator on {label(ranks)}."
        elif backend.reason:
            yield f"JAX could not start the {backend.unused} of {label(ranks)}: {backend.reason}"
        else:
            yield f"JAX has no working plugin for the {backend.unused} of {label(ranks)}."


def remedy(accelerator: str) -> str:
    return NO_TPU.remedy if accelerator.upper() == "TPU" else NO_CUDA.remedy


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    all_backends = backends(cell)
    on_cpus, others = only(all_backends, fault.culprits), without(all_backends, fault.culprits)
    doings = {}
    for rank, backend in all_backends.items():
        what = "runs on" if backend.state == "done" else "waits for all to start"
        doings[rank] = Doing(f"{what} {backend.platform}", frame=innermost_of_user(backend.frames))
    hosts = sorted({cell.ranks[rank].host for rank in on_cpus} - {""})
    details = list(reasons(on_cpus))
    if hosts:
        details.append(f"Look at {', '.join(hosts[:4])}.")
    summary = f"{label(on_cpus)} fell back to CPUs, and {label(others)} did not"
    return Explanation(summary, sides_doing(doings), details, remedy(first_value(others).platform))

"""`runtime`: the ranks agree and have entered, or one is frozen. The fault is inside the program, or below it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, sides_of
from allranks.diagnosis.grouping import all_of, first_value, only, variants, without
from allranks.diagnosis.state.lifecycle import is_busy
from allranks.diagnosis.state.stacks import native_stack_lines
from allranks.diagnosis.waiting.devices import StuckDevices, stuck_devices
from allranks.diagnosis.waiting.graph import Stall, WaitGraph
from allranks.diagnosis.waiting.nccl import read_nccl
from allranks.diagnosis.waiting.waits import Wait, calls_of
from allranks.english import label, subject
from allranks.runtimes.messages import standing
from allranks.trace.cell import Call, Cell
from allranks.trace.records import Kind


def frozen_ranks(evidence: Evidence) -> Iterator[Fault]:
    """Ranks whose process is stopped, or whose host cannot be reached."""
    cell, graph = evidence.cell, evidence.graph
    frozen_for = {}
    for rank, seen in cell.ranks.items():
        if seen.condition and not seen.ended:
            frozen_for[rank] = seen.seconds_since(seen.condition.time)
    if frozen_for:
        yield Fault(
            culprits=tuple(frozen_for),
            calls=calls_of(reversed(graph.live)),
            others=list(cell.ranks),
            waited=max(*frozen_for.values(), graph.longest_stall(graph.live)),
        )


def untraced_calls(evidence: Evidence) -> Iterator[Fault]:
    """Ranks in an MPI call of which it is unknown whom it waits for. So nobody is blamed."""
    graph = evidence.graph
    if inside := graph.live_in(Kind.UNTRACED):
        calls = calls_of(inside)
        calls |= graph.waiting_for(calls)
        unoccupied = [rank for rank in evidence.cell.ranks if rank not in graph.involved]
        yield Fault(calls=calls, others=unoccupied, waited=graph.longest_stall(inside))


def entered_calls(evidence: Evidence) -> Iterator[Fault]:
    """Calls that lack no peer, and still do not end."""
    reported: set[int] = set()
    for stall in evidence.graph.stalls:
        wait = _wait_for_nobody(evidence.graph, stall)
        if wait is None or wait.rank in reported or wait.call.kind == Kind.UNTRACED:
            continue
        fault = _entered(evidence, stall, wait.call)
        reported.update(fault.calls)
        yield fault


def _wait_for_nobody(graph: WaitGraph, stall: Stall) -> Wait | None:
    """The wait at the start or at the end of a stall that lacks no peer."""
    candidates = [stall.waits[0], *all_of(only(graph.by_rank, stall.culprits).values())]
    # A rank at the end of the stall that is itself in a call holds things up only if that call has lasted.
    least = (stall.waited or 0) / 2
    for wait in candidates:
        if not wait.missing and wait.seconds >= least:
            return wait
    return None


def _entered(evidence: Evidence, stall: Stall, call: Call) -> Fault:
    fault = Fault(calls={call.rank: call}, others=stall.others, waited=stall.waited)
    alignment = evidence.alignments.get(call.group_id)
    if alignment and call.kind == Kind.COLLECTIVE and not call.is_background:
        fault.group, fault.position = call.group_id, call.seq
        if calls := alignment.calls_at(call.seq):
            fault.calls = calls
    inside = sorted(rank for rank, each in fault.calls.items() if not each.finished)
    if len(inside) < len(fault.calls):
        fault.culprits = tuple(inside)
    else:
        fault.culprits = read_nccl(evidence.cell).culprits
    if devices := stuck_devices(evidence.cell, fault.calls):
        fault.site = devices.first.frame
    return fault


_DATA_DEPENDENT = (
    "Look first for a while_loop or cond that holds a collective and whose condition differs between ranks. "
    "Reduce the condition over all ranks, for example with pmax."
)
_BELOW = "Otherwise look below JAX, at the network, the driver or a host callback. `allranks doctor` tests collectives."
_IF_LONG = f"A long computation looks the same: if it may be one, raise --timeout. {_BELOW}"
_IF_COPIED = f"A log that was copied while the job ran looks the same. {_BELOW}"
_COMPUTING = "This looks like a long computation, not a hang: raise --timeout, or look for a loop that never ends."
_HELD_UP = (
    "Look at what the missing device runs before this collective: a host callback, a long computation, "
    "or a loop or branch that it leaves at another point. If there is none, suspect its driver."
)
_DEEP = " On CPUs, --deep shows which collective each device is in."


def explain_frozen(evidence: Evidence, fault: Fault) -> Explanation:
    cell, ranks = evidence.cell, fault.culprits
    lost = {seen.host for seen in cell.ranks.values() if seen.condition and seen.condition.state == "unreachable"}
    if lost:
        state = "unreachable"
        summary = f"{label(ranks)} cannot be reached on host {', '.join(sorted(lost))}"
        advice = "Check that the host is up and on the network."
    else:
        state = "stopped"
        summary = f"{subject(ranks, 'is', 'are')} frozen: the process is stopped"
        advice = "A signal or a debugger stopped it. SIGCONT lets it go on."
    sides = [Side(ranks, state), *sides_of(without(fault.calls, ranks))]
    return Explanation(summary, sides, _from_below(cell, cell.ranks), advice)


def explain_untraced(evidence: Evidence, fault: Fault) -> Explanation:
    inside = {rank: call.operation.name for rank, call in fault.calls.items() if call.kind == Kind.UNTRACED}
    return Explanation(
        f"{subject(inside, 'is', 'are')} inside MPI, in {' or '.join(sorted(set(inside.values())))}",
        sides_of(fault.calls),
        ["allranks does not follow whom this call waits for, so the trace does not decide which rank is at fault."],
        "Check that every rank that this call needs makes the matching call. The stacks show where the others are.",
    )


def explain_entered(evidence: Evidence, fault: Fault) -> Explanation:
    cell, call = evidence.cell, first_value(fault.calls)
    inside = {rank: each for rank, each in fault.calls.items() if not each.finished} or fault.calls
    done = tuple(sorted(fault.calls.keys() - inside.keys()))
    # A rank that waits in gloo uses no CPU. In MPI, and for a GPU, it spins.
    computing = []
    if call.is_launch:
        computing = [rank for rank in inside if _is_computing(cell, rank)]

    sides = sides_of(inside)
    name = call.operation.name
    if done:
        summary = f"{subject(inside, 'is', 'are')} still inside {name}, which {subject(done, 'has', 'have')} completed"
        sides.append(Side(done, "completed it"))
    elif fault.position:
        summary = f"all ranks entered {name}, and none has come out"
    else:
        summary = f"rank {call.rank} entered {name}, and has not come out"

    if computing:
        summary += f": {subject(computing, 'is', 'are')} still computing"
        advice = _COMPUTING
    elif done and call.is_launch:
        advice = _DATA_DEPENDENT
    elif cell.source.shows_times:
        advice = _IF_LONG
    else:
        advice = _IF_COPIED

    details = _from_below(cell, fault.calls)
    if fault.position:
        details.insert(0, _ruled_out(cell, fault))
    explanation = Explanation(summary, sides, details, advice)

    nccl = read_nccl(cell)
    if nccl.finding and not done:
        return replace(explanation, summary=f"{summary}; {nccl.finding}", advice=nccl.advice)
    if devices := stuck_devices(cell, fault.calls):
        return _with_devices(explanation, fault, devices)
    if any((seen.events["kind"] == Kind.MARK).any() for seen in cell.ranks.values()):  # it ran with --deep
        return replace(explanation, details=[*details, "No device is inside a collective."])
    if call.is_launch and not computing:
        return replace(explanation, advice=advice + _DEEP)
    return explanation


def _ruled_out(cell: Cell, fault: Fault) -> str:
    agreed = "the same program" if first_value(fault.calls).is_launch else "the same call"
    if not cell.source.shows_types:
        agreed += " as far as a log shows, which is without dtype, reduction and communicator"
    return f"Ruled out: {label(fault.calls)} all entered, at the same position, with {agreed}."


def _with_devices(explanation: Explanation, fault: Fault, devices: StuckDevices) -> Explanation:
    """Add what --deep shows of each device."""
    summary, advice = explanation.summary, explanation.advice
    if devices.missing:
        summary += f"; {label(devices.missing, 'device')} never reached the {devices.describe(devices.first)}"
        if not fault.culprits:
            advice = _HELD_UP
    details = [*devices.lines(), *explanation.details]
    return Explanation(summary, explanation.sides, details, advice, missing_devices=devices.missing)


def _is_computing(cell: Cell, rank: int) -> bool:
    seen = cell.ranks[rank]
    return seen.settings.get("backend") == "cpu" and is_busy(seen)


def _from_below(cell: Cell, ranks: Iterable[int]) -> list[str]:
    """Sentences on what the runtime wrote on these ranks, on NCCL's counts, and on their native stacks."""
    written = {}
    native = {}
    for rank in ranks:
        seen = cell.ranks[rank]
        written[rank] = tuple(standing([message.text for message in seen.messages])[-3:])
        if seen.stack:
            native[rank] = seen.stack.native
    lines = []
    for writers, texts in variants(written)[:4]:
        for text in texts:
            lines.append(f"{label(writers).capitalize()} wrote: {text}")
    return [*lines, *read_nccl(cell).sentences, *native_stack_lines(native)]

"""`runtime`: the ranks agree and have entered, or one is frozen. The fault is inside the program, or below it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, sides_of
from allranks.diagnosis.state.lifecycle import BUSY_CORES
from allranks.diagnosis.waiting.devices import stuck_devices
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.runtimes.messages import standing
from allranks.trace.cell import Cell
from allranks.trace.records import Flag, Kind


def frozen_ranks(evidence: Evidence) -> Iterator[Fault]:
    cell, live = evidence.cell, evidence.graph.live
    since = {rank: seen.condition.time for rank, seen in cell.ranks.items() if seen.condition and not seen.ended}
    if since:
        waited = max(cell.ranks[rank].seconds_since(time) for rank, time in since.items())
        waited = max([waited, *map(evidence.graph.stalled, live)])
        calls = {wait.rank: wait.call for wait in reversed(live)}
        yield Fault(culprits=tuple(since), calls=calls, others=list(cell.ranks), waited=waited)


def untraced_calls(evidence: Evidence) -> Iterator[Fault]:
    """Whom such a call waits for is unknown, so nobody is blamed."""
    graph = evidence.graph
    if inside := [wait for wait in graph.live if wait.call.kind == Kind.UNTRACED]:
        calls = {wait.rank: wait.call for wait in inside}
        calls |= graph.waiting_for(calls)
        unoccupied = [rank for rank in evidence.cell.ranks if rank not in graph.involved]
        yield Fault(calls=calls, others=unoccupied, waited=max(map(graph.stalled, inside)))


def entered_calls(evidence: Evidence) -> Iterator[Fault]:
    graph = evidence.graph
    reported: set[int] = set()
    for stall in graph.stalls:
        # A rank at the end of the stall that is itself in a call holds things up only if that call has lasted.
        own = (wait for rank in stall.culprits for wait in graph.by_rank.get(rank, []))
        waits = [
            wait for wait in (stall.waits[0], *own) if not wait.missing and 2 * wait.seconds >= (stall.waited or 0)
        ]
        if not waits or waits[0].rank in reported or waits[0].call.kind == Kind.UNTRACED:
            continue
        call = waits[0].call
        fault = Fault(calls={call.rank: call}, others=stall.others, waited=stall.waited)
        if call.kind == Kind.COLLECTIVE and call.group_id in evidence.alignments and not waits[0].background:
            fault.group, fault.position = call.group_id, call.seq
            fault.calls = evidence.alignments[call.group_id].calls_at(call.seq) or fault.calls
        inside = tuple(rank for rank, each in sorted(fault.calls.items()) if not each.finished)
        if len(inside) < len(fault.calls):
            fault.culprits = inside
        if devices := stuck_devices(evidence.cell, fault.calls):
            fault.site = devices.first.frame
        reported.update(fault.calls)
        yield fault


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
        state, summary = "unreachable", f"{label(ranks)} cannot be reached on host {', '.join(sorted(lost))}"
        advice = "Check that the host is up and on the network."
    else:
        state, summary = "stopped", f"{subject(ranks, 'is', 'are')} frozen: the process is stopped"
        advice = "A signal or a debugger stopped it. SIGCONT lets it go on."
    others = {rank: fault.calls[rank] for rank in fault.calls.keys() - set(ranks)}
    return Explanation(summary, [Side(ranks, state), *sides_of(others)], _from_below(cell, cell.ranks), advice)


def explain_untraced(evidence: Evidence, fault: Fault) -> Explanation:
    inside = {rank: call.operation.name for rank, call in fault.calls.items() if call.kind == Kind.UNTRACED}
    return Explanation(
        f"{subject(inside, 'is', 'are')} inside MPI, in {' or '.join(sorted(set(inside.values())))}",
        sides_of(fault.calls),
        ["allranks does not follow whom this call waits for, so the trace does not decide which rank is at fault."],
        "Check that every rank which this call needs makes its part of it. The stacks show where the others are.",
    )


def explain_entered(evidence: Evidence, fault: Fault) -> Explanation:
    cell, call = evidence.cell, next(iter(fault.calls.values()))
    inside = {rank: fault.calls[rank] for rank in fault.culprits or fault.calls}
    done, name = fault.calls.keys() - inside.keys(), call.operation.name
    sides, details = sides_of(inside), _from_below(cell, fault.calls)
    advice = _IF_LONG if cell.source.shows_times else _IF_COPIED
    who, none = ("all ranks", "none has") if fault.position else (f"rank {call.rank}", "has not")
    summary = f"{who} entered {name}, and {none} come out"
    # A rank that waits in gloo uses no CPU. In MPI, and for a GPU, it spins.
    busy = [rank for rank in inside if call.flags & Flag.LAUNCH and _is_computing(cell, rank)]
    if done:
        summary = f"{subject(inside, 'is', 'are')} still inside {name}, which {subject(done, 'has', 'have')} completed"
        sides.append(Side(tuple(sorted(done)), "completed it"))
    if busy:
        summary, advice = f"{summary}: {subject(busy, 'is', 'are')} still computing", _COMPUTING
    elif done and call.flags & Flag.LAUNCH:
        advice = _DATA_DEPENDENT
    if fault.position:
        agreed = "the same program" if call.flags & Flag.LAUNCH else "the same call"
        if not cell.source.shows_types:
            agreed += " as far as a log shows, which is without dtype, reduction and communicator"
        details.insert(0, f"Ruled out: {label(fault.calls)} all entered, at the same position, with {agreed}.")
    devices = stuck_devices(cell, fault.calls)
    if devices is None:
        is_deep = any((seen.events["kind"] == Kind.MARK).any() for seen in cell.ranks.values())
        if is_deep:
            details.append("No device is inside a collective.")
        elif call.flags & Flag.LAUNCH and not busy:
            advice += _DEEP
        return Explanation(summary, sides, details, advice)
    if devices.missing:
        summary += f"; {label(devices.missing, 'device')} never reached the {devices.describe(devices.first)}"
        advice = advice if fault.culprits else _HELD_UP
    return Explanation(summary, sides, [*devices.lines(), *details], advice, devices.missing)


def _is_computing(cell: Cell, rank: int) -> bool:
    seen = cell.ranks[rank]
    return seen.settings.get("backend") == "cpu" and seen.stack is not None and (seen.stack.cores or 0) >= BUSY_CORES


def _from_below(cell: Cell, ranks: Iterable[int]) -> list[str]:
    said = {rank: tuple(standing([message.text for message in cell.ranks[rank].messages])[-3:]) for rank in ranks}
    native = {rank: stack.native for rank in said if (stack := cell.ranks[rank].stack) and stack.native}
    lines = [f"{label(ranks).capitalize()} wrote: {text}" for ranks in alike(said)[:4] for text in said[ranks[0]]]
    return lines + [f"Native stack of {label(ranks)}: {' < '.join(native[ranks[0]])}" for ranks in alike(native)[:4]]

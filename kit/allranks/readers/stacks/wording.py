"""What peek says. Each finding also says what else would look the same."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from allranks.diagnosis.faults import Explanation, Side
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.readers.stacks.numbering import Job
from allranks.readers.stacks.sightings import Doing, Place, Sighting, Stage
from allranks.views.text import MAX_ROWS, table

_AGAIN = "Peek again later: if the ranks have moved on, it was only slow."
_RECORD = "`allranks record` on the next run"
_UNREAD = Place(Doing.HOST, "its stack cannot be read")


def stopped(job: Job, ranks: Collection[int]) -> Explanation:
    process = job.ranks[min(ranks)].process
    advice = f"A signal or a debugger stopped it. SIGCONT lets it go on: `kill -CONT {process.pid}` on {process.host}."
    return Explanation(f"{subject(ranks, 'is', 'are')} frozen: the process is stopped", _sides(job), advice=advice)


def compiling(job: Job, ranks: Collection[int], waiting: Collection[int]) -> Explanation:
    summary = f"{subject(ranks, 'is', 'are')} still tracing or compiling while {subject(waiting, 'waits', 'wait')}"
    if any(_place(job.ranks[rank]).tracing for rank in ranks):
        advice = "It uses no CPU. Its stack shows what holds it in the traced function."
    else:
        advice = (
            "It uses no CPU. On GPUs, ranks share the tuning of a program, and so wait for each other as they compile. "
            "To see whether they disagree, try a run with XLA_FLAGS=--xla_gpu_shard_autotuning=false."
        )
    return Explanation(summary, _sides(job), [_slow_or_stuck(job)], f"{advice} {_AGAIN}")


def blocked(job: Job, ranks: Collection[int], waiting: Collection[int]) -> Explanation:
    summary = f"{subject(ranks, 'stays', 'stay')} in host code while {subject(waiting, 'waits', 'wait')}"
    if all(job.ranks[rank].busy for rank in ranks):
        advice = "It uses the CPU, but to poll or in another thread. Its stacks show what holds it."
    else:
        advice = "Its stack shows what holds it, such as an empty queue, a lock or a file."
    return Explanation(summary, _sides(job), [_slow_or_stuck(job)], f"{advice} {_AGAIN}")


def gone(job: Job, waiting: Collection[int]) -> Explanation:
    summary = f"{subject(job.unseen, 'has', 'have')} ended or never started, while {subject(waiting, 'waits', 'wait')}"
    advice = (
        "Check that as many tasks were started as the program expects. `allranks report` on the job's log may "
        "tell how one ended."
    )
    return Explanation(summary, _sides(job), advice=advice)


def communicates_while_tracing(job: Job, ranks: Collection[int]) -> Explanation:
    who, others = subject(ranks, "communicates", "communicate"), job.ranks.keys() - set(ranks)
    advice = (
        "Code in a jitted function runs on the host only while JAX traces it, and ranks trace at different times. "
        "Move the call out of the function. If it is mpi4jax's own, pass it a communicator that all ranks have made."
    )
    return Explanation(
        f"{who} while tracing a function, and {subject(others, 'does', 'do')} not", _sides(job), (), advice
    )


def different_places(job: Job, sides: Sequence[Sequence[int]], culprits: Collection[int]) -> Explanation:
    ended = [rank for rank, seen in job.ranks.items() if _place(seen).doing is Doing.EXITING]
    inside = [side for side in sides if side[0] not in ended]
    if len(inside) == 1:
        summary = (
            f"{subject(inside[0], 'waits', 'wait')} in a call, and {subject(ended, 'has', 'have')} ended without it"
        )
    else:
        summary = "the ranks wait at different lines"
    details = ["Stacks do not show the calls' arguments or order. The ranks may have parted earlier than here."]
    if not culprits:
        details.append("The stacks do not decide which side is wrong: either may need the change.")
    if any(_place(seen).doing is Doing.DEVICE for seen in job.ranks.values()):
        details.append("JAX runs ahead of its devices, so ranks at different lines may also wait for one long program.")
    if job.unseen:
        details.append(f"They may also all wait for {label(job.unseen)}.")
    advice = (
        "Every rank must make the same calls, as many times. Look for a branch, an early stop or a loop length that "
        f"depends on the rank or on its own data. {_RECORD} names the first call that differs."
    )
    return Explanation(summary, _sides(job), [*details, *_native_stacks(job)], advice)


def same_place(job: Job, ranks: Collection[int]) -> Explanation:
    place = _place(job.ranks[min(ranks)])
    who = "all ranks wait" if len(ranks) == job.size > 1 else subject(ranks, "waits", "wait")
    summary = f"{who} at the same line" if len(ranks) > 1 else f"{who} {place.what}"
    if place.doing is Doing.STARTING:
        summary = f"{who} {place.what}"
        advice = (
            "It returns when all processes have joined. Check that as many were started as were declared, each with "
            "its own id, and that all can reach the same coordinator."
        )
        if job.unseen:
            advice = f"The job declares {job.size} processes, and peek saw {len(job.ranks)}. {advice}"
    elif place.doing is Doing.EXITING:
        summary = f"{who} to exit"
        advice = "Look for a rank that has not ended, or for a message or request that was never completed."
    elif len(ranks) < job.size:
        advice = "The cause may be on a rank that was not seen, so look at those first."
    elif place.doing is Doing.MESSAGE:
        advice = "If all receive before they send, or all send first, use sendrecv. Otherwise compare peers and tags."
    else:
        advice = (
            "The calls may differ in shape, root or program, or be in different passes of a loop: "
            f"{_RECORD} tells. If they agree, look below, at the network or the driver, with `allranks doctor`."
        )
    details = [*_starts(job), _slow_or_stuck(job), *_native_stacks(job)]
    return Explanation(summary, _sides(job), details, advice)


def ended(ranks: Collection[int]) -> str:
    return f"{subject(ranks, 'has', 'have').capitalize()} just ended, so the job is changing. Peek again if it goes on."


def nobody_waits(job: Job) -> str:
    if all(seen.moved for seen in job.ranks.values()):
        return "The ranks move, and none stays in one wait. A loop that never ends would look the same."
    return (
        f"No rank stayed in a wait for another. {job.seconds:.0f} s of stacks cannot tell whether those that stay at "
        "one line are slow or stuck."
    )


def others_communicate(job: Job, waiting: Collection[int], others: Collection[int]) -> str:
    return (
        f"{subject(waiting, 'was', 'were').capitalize()} in one wait for {job.seconds:.0f} s, but "
        f"{subject(others, 'seems', 'seem')} to go on communicating. Stacks cannot tell an idle rank from a stuck one."
    )


def others_work(job: Job, waiting: Collection[int], others: Collection[int]) -> str:
    return (
        f"{subject(waiting, 'waits', 'wait').capitalize()} for a message or to exit, while "
        f"{subject(others, 'computes', 'compute')}. That is usual, but {job.seconds:.0f} s of stacks cannot tell slow "
        "from stuck."
    )


def waits_for_work(job: Job, waiting: Collection[int], others: Collection[int]) -> str:
    if all(Doing.COMPILING in job.ranks[rank].passed for rank in others):
        return f"{subject(waiting, 'waits', 'wait')} while {subject(others, 'is', 'are')} still tracing or compiling"
    return f"{subject(waiting, 'waits', 'wait')} while {subject(others, 'is', 'are')} still computing"


def long_or_endless(job: Job, others: Collection[int]) -> str:
    return (
        f"{subject(others, 'uses', 'use').capitalize()} the CPU, and {job.seconds:.0f} s of stacks cannot tell a long "
        "step from a loop that never ends. Peek again later: if nothing has changed, look at the line below."
    )


def waits_for_accelerators(waiting: Collection[int]) -> str:
    return f"{subject(waiting, 'waits for its', 'wait for their')} devices at one line"


def accelerators_work_or_wait(job: Job) -> str:
    return (
        f"From the host, {job.seconds:.0f} s of a long program look the same as a collective that hangs. Peek again "
        f"later. If no step has ended by then, the ranks may have launched different programs: {_RECORD} tells."
    )


def may_loop(waiting: Collection[int]) -> str:
    return (
        f"{subject(waiting, 'was', 'were').capitalize()} in the same call in every sample, in a loop whose passes "
        "cannot be counted from outside. That may be one call that is stuck, or many that complete."
    )


def overview(job: Job) -> str:
    rows = [
        [label(side.ranks), side.what, str(side.frame or ""), side.frame.code.strip() if side.frame else ""]
        for side in _sides(job)[:MAX_ROWS]
    ]
    return f"Where the ranks were:\n{table(rows)}"


def notes_on_evidence(job: Job, *, everywhere: bool) -> Iterator[str]:
    if job.numbering:
        yield job.numbering
    if all(seen.process.stage is Stage.PYTHON for seen in job.ranks.values()):
        yield "No process that was seen has loaded JAX or MPI, so these may not be the job's ranks."
    if job.unseen and not everywhere:
        yield (
            f"Only {len(job.ranks)} of {job.size} ranks were seen. The others have ended, never started, run on "
            "another host, or were not named. Give the launcher's PID, --job under Slurm, or peek on each host."
        )
    failures = {rank: seen.failure for rank, seen in job.ranks.items() if seen.failure and not seen.ended}
    for ranks in alike(failures)[:MAX_ROWS]:
        yield f"py-spy cannot read {label(ranks)}: {failures[ranks[0]]}."
    if guessed := [rank for rank, seen in job.ranks.items() if _place(seen).guessed and not seen.moved]:
        yield f"The native stack of {label(guessed)} was not read, so the line shown may be a call of JAX or MPI."
    if edited := sorted({file for seen in job.ranks.values() for file in seen.edited}):
        yield f"{', '.join(edited)} changed after the job started, so the code shown may not be the code that runs."
    yield (
        f"peek has no history: it saw {job.seconds:.0f} s of stacks, and no earlier call. It left the job running. "
        "`allranks record` traces a whole run."
    )


def _slow_or_stuck(job: Job) -> str:
    return f"The wait lasted for all {job.seconds:.0f} s of the watch. Stacks cannot tell slow from stuck beyond that."


def _place(seen: Sighting) -> Place:
    return seen.place or _UNREAD


def _sides(job: Job) -> list[Side]:
    def describe(seen: Sighting) -> str:
        if seen.stopped or seen.ended:
            return "stopped" if seen.stopped else "ended"
        if seen.moved and _place(seen).guessed:
            return "moving"
        return f"moving, mostly {_place(seen).what}" if seen.moved else _place(seen).what

    rows = {rank: (describe(seen), "", _place(seen).line) for rank, seen in job.ranks.items()}
    sides = [Side(tuple(ranks), *rows[ranks[0]]) for ranks in sorted(alike(rows), key=len)]
    return [*sides, Side(tuple(sorted(job.unseen)), "not found")] if job.unseen else sides


def _starts(job: Job) -> Iterator[str]:
    """What the ranks passed to jax.distributed.initialize."""
    starts = {rank: seen.start for rank, seen in job.ranks.items() if seen.start}
    for ranks in alike(starts, lambda start: (start.coordinator, start.size))[:MAX_ROWS]:
        start, who = starts[ranks[0]], subject(ranks, "expects", "expect").capitalize()
        yield f"{who} {start.size} processes, and the coordinator at {start.coordinator}."
    for ranks in alike(starts, lambda start: start.rank)[:MAX_ROWS]:
        if len(ranks) > 1:
            yield f"{label(ranks).capitalize()} claim the same process_id, {starts[ranks[0]].rank}."


def _native_stacks(job: Job) -> list[str]:
    native = {rank: seen.place.native for rank, seen in job.ranks.items() if seen.place and seen.place.native}
    return [f"Native stack of {label(ranks)}: {' < '.join(native[ranks[0]])}" for ranks in alike(native)[:4]]

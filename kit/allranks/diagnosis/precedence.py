"""All rules, for traces, logs and stacks, in their order of precedence.

Of two faults that share a rank, that of the earlier rule is the cause, and the other is its effect. A fault that rests
on waiting, and so has `waited`, yields to all that do not.

To add a cause, write one module in `causes/` with two functions: one finds the facts, and one words them.

    from allranks.diagnosis.faults import Explanation, Fault, sides_of
    from allranks.trace.records import Kind

    def busy_senders(evidence):
        for rank, seen in evidence.cell.ranks.items():
            sends = seen.events[seen.events["kind"] == Kind.SEND]
            if len(sends) > 50:
                last = evidence.cell.call(rank, sends[-1])  # which gives the finding its site
                yield Fault(culprits=(rank,), calls={rank: last})

    def explain(evidence, fault):
        summary = f"rank {fault.culprits[0]} sends many messages"
        return Explanation(summary, sides_of(fault.calls), advice="Send fewer.")

Then import it here, and add one line to the list, below the faults that can lead to it. If in doubt, put it under
"What a cell leaves behind".

    Rule("chatty", Needs.TRACE, chatty.busy_senders, chatty.explain),

A new cause is just a word: verdicts, views and `%%allranks --expect` take it from this list, and not from `Cause`.

Rules also see cells that still run, where a finding stops the ranks, and traces that lack some ranks. So check
`cell.unfinished` and `cell.untraced` before you conclude anything from what is missing. To try a rule, pass a made-up
cell from `Job` in tests/made_up.py to `diagnose`.
"""

from __future__ import annotations

from typing import Any

from allranks.diagnosis.causes import (
    absent,
    blocked,
    children,
    compile,
    counts,
    crash,
    cycle,
    differs,
    error,
    fallback,
    inputs,
    lone_processes,
    mismatch,
    misuse,
    nan,
    order,
    program,
    requests,
    runtime,
    shutdown,
    slipped,
    startup,
    values,
)
from allranks.diagnosis.logs import rules as logged
from allranks.diagnosis.rule import AS_STATED, Needs, Rule
from allranks.diagnosis.sightings import rules as sighted
from allranks.trace.cause import Cause

# Each rule has a type of fault of its own, hence the `Any`.
PRECEDENCE: list[Rule[Any]] = [
    # Two runs
    Rule(Cause.DIFFERS, Needs.PAIR, differs.first_differences, differs.explain),
    # A job that cannot form
    Rule(Cause.MISMATCH, Needs.TRACE, startup.foreign_launchers, startup.explain_launcher),
    Rule(Cause.MISMATCH, Needs.TRACE, startup.unequal_arguments, startup.explain_arguments),
    Rule(Cause.MISMATCH, Needs.TRACE, children.second_processes, children.explain),
    Rule(Cause.MISMATCH, Needs.TRACE, fallback.split_jobs, fallback.explain),
    # Errors that lead to calls which differ
    Rule(Cause.ERROR, Needs.TRACE, error.nan_replays, error.explain_replay),
    Rule(Cause.ERROR, Needs.TRACE, error.before_cleanup, error.explain),
    # Values that differ, after which ranks may go different ways
    Rule(Cause.VALUES, Needs.TRACE, inputs.in_step, inputs.explain),
    Rule(Cause.NAN, Needs.TRACE, nan.first_nans, nan.explain),
    Rule(Cause.MISMATCH, Needs.TRACE, counts.unequal_counts, counts.explain),
    # Calls that differ, which often kill an innocent rank
    Rule(Cause.COMPILE, Needs.TRACE, compile.calls_while_tracing, compile.explain_call),
    Rule(Cause.ORDER, Needs.CALLS, order.moved_calls, order.explain),
    Rule(Cause.ABSENT, Needs.CALLS, absent.inserted_calls, absent.explain_call),
    Rule(Cause.MISMATCH, Needs.CALLS, mismatch.unequal_calls, mismatch.explain_call),
    Rule(Cause.PROGRAM, Needs.TRACE, program.replaced_calls, program.explain),
    Rule(Cause.MISMATCH, Needs.TRACE, misuse.wrong_types, misuse.explain_types),
    Rule(Cause.ABSENT, Needs.TRACE, slipped.before_misfits, slipped.explain),
    Rule(Cause.MISMATCH, Needs.CALLS, mismatch.misfit_messages, mismatch.explain_message),
    Rule(Cause.VALUES, Needs.TRACE, misuse.shared_buffers, misuse.explain_shared),
    Rule(Cause.VALUES, Needs.TRACE, requests.changed_buffers, requests.explain_buffer),
    Rule(Cause.VALUES, Needs.TRACE, values.failed_assertions, values.explain_assertion),
    # Failures that nothing led to
    Rule(AS_STATED, Needs.LOG, logged.origins, logged.explain),
    Rule(Cause.ERROR, Needs.CALLS, error.first_errors, error.explain),
    Rule(Cause.CRASH, Needs.TRACE, crash.vanished_ranks, crash.explain_vanished),
    Rule(Cause.CRASH, Needs.TRACE, crash.first_deaths, crash.explain),
    # Waits that cannot end
    Rule(Cause.RUNTIME, Needs.TRACE, runtime.frozen_ranks, runtime.explain_frozen),
    Rule(Cause.COMPILE, Needs.TRACE, compile.lone_compilations, compile.explain_lone),
    Rule(Cause.ABSENT, Needs.CALLS, absent.appended_calls, absent.explain_call),
    Rule(Cause.ABSENT, Needs.TRACE, slipped.before_waits, slipped.explain),
    Rule(Cause.MISMATCH, Needs.CALLS, mismatch.misaddressed_messages, mismatch.explain_message),
    Rule(Cause.ABSENT, Needs.CALLS, absent.unanswered_messages, absent.explain_message),
    Rule(Cause.CYCLE, Needs.CALLS, cycle.own_messages, cycle.explain_own),
    Rule(Cause.CYCLE, Needs.CALLS, cycle.circles, cycle.explain),
    Rule(Cause.ABSENT, Needs.TRACE, startup.absent_processes, startup.explain_absent),
    # Failures that count only if nothing above explains them
    Rule(Cause.CRASH, Needs.TRACE, crash.any_deaths, crash.explain),
    Rule(Cause.ERROR, Needs.CALLS, error.any_errors, error.explain),
    # What a cell leaves behind
    Rule(Cause.ABSENT, Needs.TRACE, slipped.before_leftovers, slipped.explain),
    Rule(Cause.ABSENT, Needs.TRACE, absent.unreceived_messages, absent.explain_message),
    Rule(Cause.ABSENT, Needs.TRACE, requests.forgotten_requests, requests.explain_forgotten),
    Rule(Cause.VALUES, Needs.TRACE, inputs.out_of_step, inputs.explain),
    Rule(Cause.VALUES, Needs.TRACE, values.unequal_copies, values.explain),
    Rule(Cause.MISMATCH, Needs.TRACE, lone_processes.never_joined, lone_processes.explain),
    # Stalls
    Rule(AS_STATED, Needs.LOG, logged.lost_ranks, logged.explain, after_waits=True),
    Rule(Cause.MISMATCH, Needs.TRACE, startup.other_coordinators, startup.explain_arguments),
    Rule(Cause.BLOCKED, Needs.TRACE, startup.late_processes, startup.explain_late),
    Rule(Cause.RUNTIME, Needs.TRACE, startup.unconnected_processes, startup.explain_unconnected),
    Rule(Cause.RUNTIME, Needs.TRACE, runtime.untraced_calls, runtime.explain_untraced),
    Rule(Cause.RUNTIME, Needs.CALLS, runtime.entered_calls, runtime.explain_entered),
    Rule(Cause.COMPILE, Needs.TRACE, compile.long_compilations, compile.explain_stall),
    Rule(Cause.BLOCKED, Needs.CALLS, blocked.late_ranks, blocked.explain),
    Rule(Cause.BLOCKED, Needs.TRACE, shutdown.held_up_exits, shutdown.explain),
    Rule(Cause.BLOCKED, Needs.TRACE, shutdown.endless_exits, shutdown.explain),
    Rule(Cause.BLOCKED, Needs.TRACE, shutdown.endless_teardowns, shutdown.explain),
    # What a log says of a job that stalled, where its calls show nothing
    Rule(AS_STATED, Needs.LOG, logged.any_failures, logged.explain, after_waits=True),
    # Ranks that stood still while they were watched
    Rule(Cause.RUNTIME, Needs.SIGHTINGS, sighted.stopped_ranks, sighted.explain_stopped),
    Rule(Cause.COMPILE, Needs.SIGHTINGS, sighted.compiling_ranks, sighted.explain_compiling),
    Rule(Cause.BLOCKED, Needs.SIGHTINGS, sighted.blocked_ranks, sighted.explain_blocked),
    Rule(Cause.ABSENT, Needs.SIGHTINGS, sighted.gone_ranks, sighted.explain_gone),
    Rule(Cause.COMPILE, Needs.SIGHTINGS, sighted.calls_while_tracing, sighted.explain_tracing),
    Rule(Cause.ABSENT, Needs.SIGHTINGS, sighted.different_lines, sighted.explain_different),
    Rule(Cause.RUNTIME, Needs.SIGHTINGS, sighted.singled_out_by_nccl, sighted.explain_nccl),
    Rule(Cause.RUNTIME, Needs.SIGHTINGS, sighted.same_line, sighted.explain_same),
]


def causes_of_one_run() -> list[str]:
    """Return the name of every cause that the verdict on a cell or a job can have, `none` included."""
    causes = [*Cause, *(rule.cause for rule in PRECEDENCE)]
    return [str(cause) for cause in dict.fromkeys(causes) if cause not in (AS_STATED, Cause.DIFFERS)]

import dataclasses

import msgspec
import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import ProcessState, Stack, Thread
from allranks.trace.entries.startup import JAX_INIT, Join, Launcher
from allranks.trace.entries.values import Values
from allranks.trace.records import ANY, Flag, Kind, State
from allranks.trace.tables import Collective, Operation
from allranks.views.text import verdict_text
from tests.invariance import HOUR, outcome, shifted
from tests.made_up import EPOCH, Job

HELD, ENTERED, PENDING = ({"state": state} for state in (State.HELD, State.ENTERED, State.PENDING))


def said(job, after=0.0):
    verdict = diagnose(job.cell(after))
    first = verdict.findings[0] if verdict.findings else None
    return (first.cause, list(first.culprits), first.site and first.site.line) if first else "none"


def test_a_rank_that_ends_early_is_the_culprit_and_the_site_is_where_its_peers_wait():
    assert said(Job(3).launch([0, 1, 2]).launch([0, 1], line=7, **HELD).end([2])) == ("absent", [2], 7)


def test_on_a_tie_absent_names_the_rank_that_issues_the_call():
    job = Job(2).launch([1], line=7, **HELD).end([0])
    assert said(job) == ("absent", [1], 7)
    assert "Either side may need the change" in verdict_text(job.cell(), diagnose(job.cell()))


@pytest.mark.parametrize(
    ("source", "shared", "ours", "theirs"),
    [
        ("if rank == 0:\n log()\nfor epoch in a:\n for step in b:\n  train()", [], 2, 5),
        ("for step in a:\n if rank == 0: log()\n train()", [], 2, 3),
        ("for step in a:\n train()\n if rank == 0: log()", [2], 3, 2),
        ("for step in a:\n train()\n if late or rank == 0:\n  log()", [2, 4, 2], 4, 2),
        ("for step in own:\n train()\nif save:\n with file:\n  sync()", [2], 2, 5),
        ("for epoch in a:\n for step in own:\n  train()\n test()", [3], 3, 4),
    ],
)
def test_on_a_tie_between_lines_the_call_that_the_peer_passed_over_is_the_unmatched_one(source, shared, ours, theirs):
    job = Job(2)
    job.tables.sources["train.py"] = source
    for line in shared:
        job.launch([0, 1], line=line)
    job.launch([0], shape="f32[]", line=ours, **HELD).launch([1], line=theirs, **HELD)
    assert said(job) == ("absent", [0], ours)


def test_a_tie_in_shape_names_nobody():
    assert said(Job(2).launch([0], shape="f32[4]", **HELD).launch([1], shape="f32[5]", **HELD)) == ("mismatch", [], 1)


def test_matching_calls_from_different_lines_are_legal():
    assert said(Job(2).mpi([0], line=3).mpi([1], line=5).end()) == "none"


def test_the_same_lines_in_another_order_are_reported_only_at_the_cells_end():
    job = Job(3).mpi([0, 1], line=3).mpi([0, 1], line=5).mpi([2], line=5).mpi([2], line=3)
    assert said(job) == "none"
    assert said(job.end()) == ("order", [2], 5)


def test_barriers_may_come_from_their_lines_in_any_order():
    job = Job(2)
    for turn in range(2):
        job.mpi([turn], "Barrier", line=3).mpi([1 - turn], "Barrier", line=5)
    assert said(job.end()) == "none"


def test_a_rotating_root_on_a_line_of_its_own_is_no_reordering():
    job = Job(3)
    for root in range(3):
        job.mpi([root], "Bcast", peer=root, line=3).mpi([r for r in range(3) if r != root], "Bcast", peer=root, line=5)
    assert said(job.end()) == "none"


def test_batches_in_an_order_of_each_ranks_own_are_a_note_and_no_finding():
    job = Job(2)
    for ours, theirs in ((0, 1), (1, 0)):
        job.launch([0], operands=["w", f"batches[{ours}]"]).launch([1], operands=["w", f"batches[{theirs}]"])
    verdict = diagnose(job.end().cell())
    assert verdict.cause == "none"
    assert "shuffled data" in verdict.notes[0]


def test_one_skipped_call_in_a_loop_is_not_taken_for_a_swap():
    job = Job(3)
    for step in range(3):
        job.mpi([0, 1] if step == 0 else [0, 1, 2], count=1, line=3).mpi([0, 1, 2], count=2, line=4)
    assert said(job.end())[:2] == ("absent", [2])


def test_equal_collectives_in_different_programs_are_program_with_the_settings_that_differ():
    job = Job(3).launch([0], program=1, **HELD).launch([1, 2], **HELD)
    job.set([0], settings={"jax": "0.9.0"}).set([1, 2], settings={"jax": "0.10.2"})
    finding = diagnose(job.cell()).findings[0]
    assert (finding.cause, finding.culprits) == ("program", (0,))
    assert "jax is 0.9.0 on rank 0; 0.10.2 on ranks 1-2." in finding.details


def test_bytes_match_any_element_type_but_two_types_do_not_match_each_other():
    assert said(Job(3).mpi([0], dtype="").mpi([1, 2]).end()) == "none"
    assert said(Job(4).mpi([0], dtype="").mpi([1, 2]).mpi([3], dtype="s32").end())[:2] == ("mismatch", [3])


def test_a_call_made_while_tracing_is_compile():
    job = Job(3).mpi([1], count=1, flags=Flag.TRACING, line=2, **HELD).mpi([0, 2], line=3, **HELD)
    assert said(job) == ("compile", [1], 2)


def test_a_slow_rank_is_only_suspected_until_the_timeout():
    stack = Stack(EPOCH, (Thread("MainThread", True, (Frame("train.py", 12, "load"),)),))
    job = Job(2, timeout=10).launch([0], **HELD).set([1], stack=stack)
    assert said(job, after=9) == "none"
    assert diagnose(job.cell(9)).suspicion.cause == "blocked"
    assert said(job, after=11) == ("blocked", [1], 12)


def test_the_wait_is_followed_through_other_groups_to_the_rank_that_compiles():
    job = Job(3, timeout=1).launch([0], members=[0, 1], **HELD).launch([1], members=[1, 2], **HELD)
    job.compile([2], reason="argument x was f32[4] and is now f32[5]", line=8, **ENTERED)
    assert said(job, after=2) == ("compile", [2], 8)
    assert "was f32[4] and is now f32[5]" in diagnose(job.cell(2)).findings[0].details[0]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_lone_compilation_is_put_down_to_shared_autotuning_only_on_gpus(backend):
    job = Job(2, timeout=1).launch([0], **HELD).compile([1], **ENTERED).set([0, 1], settings={"backend": backend})
    assert ("--xla_gpu_autotune_level=0" in diagnose(job.cell(2)).findings[0].advice) == (backend == "gpu")


def test_a_launch_that_all_entered_is_runtime_and_blames_those_still_inside():
    assert said(Job(2, timeout=1).launch([0, 1], **ENTERED), after=2) == ("runtime", [], 1)
    assert said(Job(3, timeout=1).launch([0, 1]).launch([2], **PENDING).end([0, 1]), after=2) == ("runtime", [2], 1)


def test_an_unreachable_host_is_named():
    job = Job(2, timeout=1).launch([0], **HELD).set([1], condition=ProcessState(EPOCH, "unreachable"))
    assert diagnose(job.cell(2)).findings[0].summary == "rank 1 cannot be reached on host host"


def test_a_mismatch_wins_over_the_death_that_it_causes():
    job = Job(3).mpi([0, 1], **ENTERED).mpi([2], count=9, **ENTERED).dies([0], "killed by SIGABRT")
    assert said(job)[:2] == ("mismatch", [2])


@pytest.mark.parametrize("torn", [False, True])
def test_a_death_may_be_an_echo_where_another_ranks_trace_is_incomplete(torn):
    job = Job(2).mpi([0, 1]).dies([0], "").set([1], torn=torn)
    assert ("does not decide what failed first" in diagnose(job.cell()).findings[0].advice) == torn


@pytest.mark.parametrize("error", ["JaxRuntimeError", "ValueError"])
def test_a_death_wins_over_the_lost_connections_of_its_peers(error):
    job = Job(3).launch([0, 1], state=State.FAILED, line=4).dies([2], after=5)
    job.raises([0, 1], error, "UNKNOWN: Gloo all-reduce failed: Connection closed by peer")
    assert said(job) == ("crash", [2], 4)


def test_ranks_that_gave_up_on_a_late_peer_are_not_blamed():
    job = Job(2, timeout=1).launch([0], state=State.FAILED).raises([0], "JaxRuntimeError", "DEADLINE_EXCEEDED: Gloo")
    assert said(job, after=40)[:2] == ("blocked", [1])


def test_a_hang_that_was_then_killed_as_a_whole_is_still_the_hang():
    assert said(Job(2).launch([0], **ENTERED).dies([0, 1], how="", after=60), after=60)[:2] == ("blocked", [1])


def test_an_error_on_all_ranks_has_no_culprits():
    assert said(Job(3).raises([0, 1, 2])) == ("error", [], 9)
    assert said(Job(3).raises([1]).launch([0, 2], **HELD)) == ("error", [1], 9)


def test_the_same_ranks_at_barriers_of_different_names_are_a_mismatch():
    assert said(Job(3).barrier([0], "a", **HELD).barrier([1, 2], "b", **HELD)) == ("mismatch", [0], 1)


def test_a_hold_that_closes_a_circle_through_a_barrier_is_released_and_no_finding():
    verdict = diagnose(Job(2).launch([0], flags=Flag.RELEASABLE, **HELD).barrier([1], "go", **HELD).cell())
    assert verdict.cause == "none"
    assert [call.rank for call in verdict.evidence.graph.releasable] == [0]


def test_an_asynchronous_launch_against_a_barrier_is_not_final():
    job = Job(2, timeout=5).launch([0], line=3, **PENDING).barrier([1], "go", line=4, **ENTERED)
    assert said(job) == "none"
    assert said(job, after=6) == ("absent", [0], 3)


def test_a_circle_of_receives_is_spelled_out():
    job = Job(3)
    for rank in range(3):
        job.receive(rank, (rank + 1) % 3, **ENTERED)
    finding = diagnose(job.cell()).findings[0]
    assert finding.cause == "cycle"
    assert [line[:23] for line in finding.details] == [f"Rank {r} waits for rank {(r + 1) % 3}" for r in range(3)]


def test_a_wildcard_receive_is_stuck_only_when_every_sender_is():
    job = Job(3).receive(0, ANY, **ENTERED).receive(1, 0, **ENTERED)
    assert said(job) == "none"
    assert said(job.receive(2, 1, **ENTERED))[0] == "cycle"


def test_a_message_in_flight_closes_no_circle():
    assert said(Job(2).send(1, 0).receive(0, 1, **ENTERED).receive(1, 0, **ENTERED)) == "none"


def test_a_circle_of_sends_must_last_two_seconds():
    job = Job(2).send(0, 1, **ENTERED).send(1, 0, **ENTERED)
    assert said(job, after=1) == "none"
    assert said(job, after=2.1)[0] == "cycle"


@pytest.mark.parametrize("call", ["send", "receive"])
@pytest.mark.parametrize("ranks", [(1,), (0, 1, 2)])
def test_ranks_that_wait_for_themselves_are_the_culprits_of_one_finding(call, ranks):
    job = Job(3)
    for rank in ranks:
        getattr(job, call)(rank, rank, **ENTERED)
    [finding] = diagnose(job.cell(3)).findings
    assert (finding.cause, finding.culprits) == ("cycle", ranks)
    assert finding.details[0].startswith(f"A {call} ") and "Skip the rank's own number" in finding.advice


@pytest.mark.parametrize(("state", "causes"), [(State.PENDING, ["cycle"]), (State.DONE, [])])
def test_a_send_waits_for_the_rank_that_has_only_matched_its_message(state, causes):
    job = Job(2).send(0, 1, **ENTERED).receive(1, 0, state=state, flags=Flag.MATCHED).receive(1, 0, **ENTERED)
    findings = diagnose(job.cell(3)).findings
    assert [finding.cause for finding in findings] == causes
    assert all("Rank 1 has matched the message of rank 0" in finding.advice for finding in findings)


def test_a_message_that_is_never_received_is_absent():
    assert said(Job(2).send(0, 1).send(0, 1, line=6).receive(1, 0).end()) == ("absent", [0], 6)


def test_findings_in_disjoint_teams_are_both_reported():
    job = Job(4).launch([0], members=[0, 1], **HELD).launch([2], members=[2, 3], **HELD).end([1, 3])
    assert [finding.culprits for finding in diagnose(job.cell()).findings] == [(0,), (2,)]


def test_the_running_hash_shows_a_divergence_that_the_ring_has_overwritten():
    job = Job(3).mpi([0, 1]).mpi([2], reduction="MAX")
    cell = job.mpi([0, 1, 2]).mpi([0, 1, 2]).end().cell()
    for seen in cell.ranks.values():
        seen.events, seen.overwritten = seen.events[1:], True
    finding = diagnose(cell).findings[0]
    assert (finding.cause, finding.culprits) == ("mismatch", (2,))
    assert "overwritten" in finding.summary


def test_a_torn_trace_does_not_prove_that_a_call_is_absent():
    job = Job(3, timeout=1).launch([0, 1], **HELD).end([2]).set([2], torn=True)
    finding = diagnose(job.cell(2)).findings[0]
    assert finding.cause == "blocked"
    assert "does not decide" in finding.advice


@pytest.mark.parametrize(("rounding", "cause"), [(False, "values"), (True, "none")])
def test_replicas_that_differ_are_a_finding_unless_by_rounding(rounding, cause):
    values = Values(1, "w", ("0-1", "2"), ("1", "2"), "the largest difference is 1", rounding)
    verdict = diagnose(dataclasses.replace(Job(3).end().cell(), values=(values,)))
    assert verdict.cause == cause
    assert len(verdict.notes) == rounding


def two_lines(source, ours, theirs):
    job = Job(2)
    job.tables.sources["train.py"] = source
    return said(job.mpi([0], line=ours, **HELD).mpi([1], line=theirs, count=9, **HELD))[:2]


@pytest.mark.parametrize(
    ("source", "ours", "theirs", "expected"),
    [
        ("if root:\n c.Allreduce(a)\nelse:\n c.Allreduce(b)", 2, 4, ("mismatch", [])),
        ("if root:\n c.Allreduce(a)\nelif last:\n pass\nelse:\n c.Allreduce(b)", 2, 6, ("mismatch", [])),
        ("match rank:\n case 0: c.Allreduce(a)\n case _: c.Allreduce(b)", 2, 3, ("mismatch", [])),
        ("def f():\n if root:\n  return c.Allreduce(a)\n return c.Allreduce(b)", 3, 4, ("mismatch", [])),
        ("if rank == 0:\n c.Allreduce(a)\nif rank > 0:\n c.Allreduce(b)", 2, 4, ("mismatch", [])),
        ("if rank == 0:\n c.Allreduce(a)\nif step > 0:\n c.Allreduce(b)", 2, 4, ("absent", [0])),
        ("def f():\n if r and c.Allreduce(a): return 1\n c.Allreduce(b)", 2, 3, ("absent", [0])),
        (f"if {'+'.join('1' * 400)}:\n c.Allreduce(a)\nc.Allreduce(b)", 2, 3, ("absent", [0])),
        ("(c.Allreduce(a)\n if root else\n c.Allreduce(b))", 1, 3, ("mismatch", [])),
        ("if root:\n c.Allreduce(a)\n c.Allreduce(b)\nelse:\n c.Allreduce(b)", 2, 5, ("absent", [0])),
        ("if root:\n c.Allreduce(a)\nelse:\n c.Allreduce(n)\n c.Allreduce(b)", 2, 4, ("absent", [1])),
        ("if root:\n c.Allreduce(a)\n c.Allreduce(b)\nelse:\n c.Allreduce(b)\n c.Allreduce(a)", 2, 5, ("order", [])),
        ("if root:\n c.Allreduce(a)\nc.Allreduce(b)", 2, 3, ("absent", [0])),
        ("%time y = 1\n!ls\nif root:\n c.Allreduce(a)\nelse:\n c.Allreduce(b)", 4, 6, ("mismatch", [])),
    ],
)
def test_calls_in_two_arms_stand_for_each_other_unless_one_arm_has_more(source, ours, theirs, expected):
    assert two_lines(source, ours, theirs) == expected


def test_the_site_of_a_skipped_call_is_that_call_and_not_the_culprits_next():
    job = Job(3)
    job.tables.sources["train.py"] = "if particles:\n write()\ntotal()"
    assert said(job.mpi([0, 1], "Write_all", line=2, **HELD).mpi([2], line=3, **HELD)) == ("absent", [2], 2)


def test_a_rank_inside_an_untraced_mpi_call_is_said_to_be_there_and_nobody_is_blamed():
    job = Job(2, timeout=1).mpi([0], **ENTERED).add([1], Kind.UNTRACED, Operation("Win.Start"), line=5, **ENTERED)
    assert said(job, after=0.5) == "none"
    assert said(job, after=2) == ("runtime", [], 5)
    assert diagnose(job.cell(2)).findings[0].summary == "rank 1 is inside MPI, in Win.Start"


def test_an_error_and_a_stall_of_other_ranks_are_both_reported():
    job = Job(3, timeout=1).raises([0]).receive(1, 2, **ENTERED)
    assert [(f.cause, f.culprits) for f in diagnose(job.cell(2)).findings] == [("error", (0,)), ("blocked", (2,))]


def test_two_separate_circles_are_both_reported_without_the_rank_that_waits_for_one():
    job = Job(5)
    for rank, peer in enumerate([1, 0, 3, 2, 0]):
        job.receive(rank, peer, **ENTERED)
    assert [sorted(finding.marks) for finding in diagnose(job.cell()).findings] == [[0, 1], [2, 3]]


def test_a_long_chain_of_waits_leads_to_the_rank_at_its_end():
    job = Job(2000, timeout=1)
    for rank in range(1999):
        job.receive(rank, rank + 1, **ENTERED)
    assert said(job, after=2)[:2] == ("blocked", [1999])


@pytest.mark.parametrize(("cores", "words"), [(0.9, "ranks 0-1 are still computing"), (0.0, "the network")])
def test_ranks_that_compute_in_a_long_launch_are_not_sent_to_the_network(cores, words):
    job = Job(2, timeout=1).launch([0, 1], **ENTERED)
    job.set([0, 1], stack=Stack(EPOCH, cores=cores), settings={"backend": "cpu"})
    text = verdict_text(job.cell(2), diagnose(job.cell(2)))
    assert words in text
    assert ("network" in text) == (not cores)


def test_workers_that_wait_for_a_stop_message_blame_the_rank_that_left_the_exchange():
    job = Job(3)
    for worker in (1, 2):
        job.send(0, worker).receive(worker, 0, line=4).receive(worker, 0, line=4, **ENTERED)
    assert said(job.mpi([0], "Barrier", line=9, **HELD)) == ("absent", [0], 4)


def test_a_message_on_another_communicator_is_a_mismatch():
    job = Job(2).send(0, 1, group="rows").receive(1, 0, group="columns", **ENTERED).end([0])
    assert (
        diagnose(job.cell()).findings[0].summary == "rank 1 waits for a message on columns, but rank 0 sent it on rows"
    )


@pytest.mark.parametrize(
    ("source", "limit_ms", "at_once"),
    [
        ("wait()", 60_000, True),
        ("wait()", 500, False),
        ("try: wait()\nexcept RuntimeError: pass", 60_000, False),
        ("with contextlib.suppress(RuntimeError): wait()", 60_000, False),
        ("try: wait()\nexcept RuntimeError: raise", 60_000, True),
        ("try: wait()\nexcept KeyboardInterrupt: save()", 60_000, True),
        ("try: wait()\nexcept (KeyError, errors.JaxRuntimeError): pass", 60_000, False),
        ("try: wait()\nfinally: pass", 60_000, True),
    ],
)
def test_a_barrier_whose_own_timeout_the_program_may_catch_is_given_time(source, limit_ms, at_once):
    job = Job(3, timeout=5).barrier([1, 2], "roll call", count=limit_ms, **HELD).end([0])
    job.tables.sources["train.py"] = source
    assert (said(job) != "none") == at_once
    assert said(job, after=6) == ("absent", [0], 1)


@pytest.mark.parametrize("hours", [-1, 1])
def test_the_order_of_deaths_does_not_depend_on_the_clocks(hours):
    killed_as_a_whole = Job(2).launch([0], **ENTERED).dies([0, 1], how="", after=60).cell(60)
    one_then_another = Job(2).launch([0, 1]).dies([1], after=1).dies([0], after=30).cell(30)
    for cell, expected in ((killed_as_a_whole, "blocked"), (one_then_another, "crash")):
        for rank in cell.ranks:
            assert outcome(diagnose(shifted(cell, rank, hours * HOUR))) == [(expected, (1,))]


def test_a_message_that_may_be_in_flight_closes_no_circle_at_once_when_rings_have_wrapped():
    job = Job(2).mpi([0, 1]).receive(0, 1, **ENTERED).send(1, 0, **PENDING).mpi([1], **ENTERED)
    assert said(job.set([0, 1], overwritten=True), after=0.3) == "none"
    assert said(job, after=3)[0] == "cycle"


def test_an_untraced_call_hides_no_stall_of_other_ranks():
    job = Job(3, timeout=1).receive(0, 1, **ENTERED).add([2], Kind.UNTRACED, Operation("Win.Lock"), **ENTERED)
    assert [finding.cause for finding in diagnose(job.cell(2)).findings] == ["runtime", "blocked"]


def test_an_error_is_shown_beside_a_disagreement_of_those_that_wait_for_it():
    job = Job(3).raises([0]).barrier([1], "a", **ENTERED).barrier([2], "b", **ENTERED)
    assert [finding.cause for finding in diagnose(job.cell()).findings] == ["mismatch", "error"]


def test_ranks_that_one_early_rank_leaves_in_different_groups_are_on_one_side():
    job = Job(3).launch([2], line=4, **HELD).launch([1], members=[0, 1], **HELD).end([0])
    assert {finding.culprits for finding in diagnose(job.cell()).findings} == {(0,)}


def test_a_loop_that_only_the_trace_shows_puts_the_site_on_the_new_call():
    job = Job(3)
    job.tables.sources["train.py"] = "def step():\n forward()\n backward()\n log()"
    job.mpi(job.all, count=1, line=2).mpi(job.all, count=2, line=3)
    assert said(job.mpi([0, 1], count=1, line=2, **HELD).mpi([2], count=3, line=4, **HELD)) == ("absent", [2], 4)


def test_an_earlier_pass_of_a_loop_shows_which_call_was_skipped():
    job = Job(3)
    job.tables.sources["train.py"] = "for part in parts:\n count()\n write_if_any()\n close()"
    for line in (2, 3, 4, 2):
        job.mpi(job.all, count=line, line=line)
    job.mpi([0, 1], count=3, line=3, **HELD).mpi([2], count=4, line=4, **HELD)
    assert said(job) == ("absent", [2], 3)
    assert diagnose(job.cell()).findings[0].summary.startswith("rank 2 never issues")


@pytest.mark.parametrize(
    ("size", "launched", "culprits"),
    [(3, 3, [0]), (4, 3, [2]), (2, 3, [2]), (2, None, [2]), (3, None, [])],
)
def test_who_is_at_fault_when_a_job_of_two_forms_without_rank_2(size, launched, culprits):
    launcher = launched and Launcher("mpiexec", 2, launched)
    join = Join(EPOCH, JAX_INIT, launcher=launcher, rank=2, size=size, state="failed", formed_size=2)
    job = Job(3, recorded=True).set([2], joins={JAX_INIT: join}).dies([2])
    assert said(job)[:2] == ("mismatch", culprits)
    text = verdict_text(job.cell(), diagnose(job.cell()))
    assert "rank 2 is left outside" in text
    assert ("does not decide" in text) == (not culprits)


@pytest.mark.parametrize("on_one_thread", [[], [1], [0, 1], [2]])
def test_a_rank_whose_pool_used_only_one_thread_still_shows_the_order(on_one_thread):
    job = Job(3)
    for rank in job.all:
        for thread, reduction in enumerate(["MAX", "SUM"] if rank == 2 else ["SUM", "MAX"]):
            job.mpi([rank], reduction=reduction, flags=Flag.BACKGROUND, thread=0 if rank in on_one_thread else thread)
    assert said(job.end())[:2] == ("order", [2])


@pytest.mark.parametrize(("members", "is_noted"), [([0, 1], False), ([0, 1, 2], True)])
def test_a_recompile_is_lone_only_if_another_rank_runs_that_function(members, is_noted):
    job = Job(3).compile([0, 1], "step", "a new shape", members=members)
    notes = diagnose(job.end().cell()).notes
    assert ("Only ranks 0-1 compiled step again: a new shape." in notes) == is_noted


@pytest.mark.parametrize(("field", "change"), [("reduction", {"reduction": "max"}), ("group", {"groups": "0|1-2"})])
def test_programs_that_differ_in_one_field_of_a_collective_are_a_mismatch_in_that_field(field, change):
    usual = Collective("all-reduce", "f32[4]", "sum")
    job = Job(3)
    for program, (ranks, second) in enumerate([([0], msgspec.structs.replace(usual, **change)), ([1, 2], usual)], 1):
        operation = Operation("step", (usual, second), program=program)
        job.add(ranks, Kind.COLLECTIVE, operation, signature=program, flags=Flag.LAUNCH, **HELD)
    assert diagnose(job.cell()).findings[0].summary == f"rank 0 departs from the others in the {field}"


def test_a_long_circle_is_spelled_out_only_in_its_first_steps():
    job = Job(20)
    for rank in job.all:
        job.receive(rank, (rank + 1) % 20, **ENTERED)
    details = diagnose(job.cell(3)).findings[0].details
    assert details[11].startswith("Rank 11 waits for rank 12 ")
    assert details[12:] == ["And so on, through 20 ranks."]

from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.diagnosis.verdict import diagnose
from tests.invariance import HOUR, outcome, shifted
from tests.made_up import Job

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
steps = st.lists(
    st.tuples(st.sampled_from(["all-reduce", "all-gather"]), st.integers(1, 4), st.integers(1, 4)), min_size=1
)


def job_of(size, program, change=None):
    """`change` is (rank, index, fault)."""
    job = Job(size)
    for index, (kind, length, line) in enumerate(program):
        for rank in range(size):
            fault = change[2] if change and (rank, index) == change[:2] else None
            if change and change[2] == "stop" and rank == change[0] and index >= change[1]:
                continue
            shape = "f32[9]" if fault == "shape" else f"f32[{length}]"
            job.launch([rank], "all-to-all" if fault == "kind" else kind, shape, line=line, program=fault == "constant")
    return job.end()


@st.composite
def planted(draw):
    size, program = draw(st.integers(3, 6)), draw(steps)
    fault = draw(st.sampled_from(["stop", "shape", "kind", "constant"]))
    return size, program, (draw(st.integers(0, size - 1)), draw(st.integers(0, len(program) - 1)), fault)


@seeded
@given(st.integers(1, 6), steps, st.data())
def test_equal_ranks_never_give_a_finding_however_far_each_has_got(size, program, data):
    assert diagnose(job_of(size, program).cell()).cause == "none"
    running = Job(size)
    for rank in range(size):
        for kind, length, line in program[: data.draw(st.integers(0, len(program)))]:
            running.launch([rank], kind, f"f32[{length}]", line=line)
    assert diagnose(running.cell()).cause == "none"


@seeded
@given(planted())
def test_one_planted_change_is_found_at_its_position_on_its_rank(example):
    size, program, (rank, index, fault) = example
    finding = diagnose(job_of(size, program, (rank, index, fault)).cell()).findings[0]
    cause = {"stop": "absent", "constant": "program"}.get(fault, "mismatch")
    assert (finding.cause, finding.culprits, finding.position) == (cause, (rank,), index + 1)


@seeded
@given(planted(), st.data())
def test_renumbering_the_ranks_renumbers_the_culprits(example, data):
    size, program, change = example
    cell = job_of(size, program, change).cell()
    before = diagnose(cell).findings[0]
    number = data.draw(st.permutations(range(size)))
    for seen in cell.ranks.values():
        seen.rank = number[seen.rank]
    cell.ranks = {seen.rank: seen for seen in sorted(cell.ranks.values(), key=lambda seen: seen.rank)}
    after = diagnose(cell).findings[0]
    assert (after.cause, after.position, after.site) == (before.cause, before.position, before.site)
    assert set(after.culprits) == {number[rank] for rank in before.culprits}


@seeded
@given(planted(), st.data())
def test_shifting_one_clock_by_an_hour_changes_nothing_whoever_dies_when(example, data):
    size, program, change = example
    job = job_of(size, program, data.draw(st.sampled_from([change, None])))
    for rank, after in data.draw(st.dictionaries(st.integers(0, size - 1), st.integers(0, 9))).items():
        job.set([rank], returned=None, ended=False).dies([rank], data.draw(st.sampled_from(["", "aborted"])), after)
    cell = job.cell(10)
    moved = shifted(cell, data.draw(st.integers(0, size - 1)), data.draw(st.sampled_from([HOUR, -HOUR])))
    assert outcome(diagnose(moved)) == outcome(diagnose(cell))

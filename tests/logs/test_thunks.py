"""XLA's lists of thunks. Most lines are made up after its source, since it writes them only on GPUs."""

import pytest

from tests.logs.conftest import outcome
from tests.logs.test_failures import by, said
from tests.logs.test_tracebacks import in_turn

AT = "at 2026-01-02 03:04:05.000006"


def listing(place, thunk, name, loop="", *, device=0, program="jit_step", pending=9, thread=7):
    lines = [
        f"[{device}] XLA GPU execution `{program}` failed to finish in 5m.",
        f"[{device}] Completed thunks: {place}/{place + pending} (unique thunks: 40)",
        f"[{device}] Pending thunks: {pending}/{place + pending} (unique thunks: 40)",
        f"[{device}] Last completed thunks: size=1",
        f"  - exec[{place - 1}] thunk[1/40] kKernel: fusion.1 {AT}",
        f"[{device}] First pending thunks: size=2",
        f"  - exec[{place}] thunk[{thunk}/40] kAllReduceDone: {name} {AT}{loop}",
        f"  - exec[{place + 1}] thunk[{thunk + 1}/40] kKernel: fusion.2 {AT}{loop}",
        f"[{device}] Last pending thunks: size=1",
        f"  - exec[{place + 8}] thunk[39/40] kCopy: copy.3 {AT}",
        f"[{device}] XLA GPU execution `{program}`: abort the process to avoid infinite hangs.",
    ]
    return [f"E0102 03:04:05.000006 {thread} gpu_executable.cc:700] {line}" for line in lines]


IN_PASS_8 = listing(80, 12, "all-reduce-done.3", " [while.5 iter=7]")
CASES = {
    "an earlier pass": (
        listing(70, 12, "all-reduce-done.3", " [while.5 iter=6]"),
        [1],
        "rank 1 (device 0) fell behind inside a program: in all-reduce-done.3 of jit_step, in iteration 6 of while.5",
    ),
    "an earlier instruction": (listing(78, 10, "custom-call.2", " [while.5 iter=7]"), [1], "in custom-call.2"),
    "before the loop": (listing(3, 3, "Thunk:#hlo_op=fusion.9#"), [1], "in fusion.9 of"),
    "nothing pending": (listing(78, 10, "x", pending=0), [1], "with nothing pending"),
    "a loop that it left early": (listing(75, 30, "all-gather-done"), [], "took different ways"),
    "another program": (listing(5, 5, "all-gather-done", program="jit_evaluate"), [], "in different programs"),
    "the same place": (
        IN_PASS_8,
        [],
        "ranks 0-2 (device 0): in all-reduce-done.3 of jit_step, in iteration 7 of while.5",
    ),
    "one that is ahead": (listing(90, 12, "all-reduce-done.3", " [while.5 iter=8]"), [], "ranks 0,2 (device 0) fell"),
}


@pytest.mark.parametrize(("lines", "culprits", "says"), CASES.values(), ids=CASES)
def test_a_rank_is_blamed_only_if_it_is_behind_on_the_way_of_the_others(read, lines, culprits, says):
    aborted = "srun: error: n1: tasks 0-2: Aborted (core dumped)"
    cell = read([*in_turn(by(0, IN_PASS_8), by(1, lines), by(2, IN_PASS_8)), aborted])
    assert outcome(cell) == ("runtime", culprits)
    assert says in said(cell)


def test_the_devices_of_one_process_are_told_apart_by_their_threads(read):
    places = [(80, 12, "all-reduce-done.3"), (78, 10, "fusion.4"), (80, 12, "all-reduce-done.3")]
    lists = [listing(*place, device=device, thread=20 + device) for device, place in enumerate(places)]
    cell = read(in_turn(*lists))
    assert outcome(cell) == ("runtime", [])
    assert said(cell).startswith("device 1 fell behind inside a program: in fusion.4 of jit_step")


def test_a_devices_number_is_no_rank_where_the_start_of_each_line_is_cut_off(read):
    lines = [*listing(80, 12, "all-reduce-done.3"), *listing(78, 10, "fusion.4", device=1)]
    cell = read([line.partition("700] ")[2] for line in lines])
    assert outcome(cell) == ("runtime", [])
    assert said(cell).startswith("device 1 fell behind")

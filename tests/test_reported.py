"""Programs that are model-written after the public reports which they cite, without sight of the rules.

They stay as their author wrote them. A header is that of a `Case`, but `cause` lists all that the author would accept,
and empty `culprits` leave those open. A program with `joins` calls `jax.distributed.initialize` itself.
"""

import contextlib
from pathlib import Path

import pytest

import allranks
from tests.ranks import Case, eventually, free_address, run_script
from tests.recording.jobs import has_ended, launched, mpiexec, record

pytestmark = pytest.mark.exhaustive

PROGRAMS = [Case(path) for path in sorted(Path(__file__).with_name("reported").glob("*.py"))]
TIMEOUT = 6  # for a program that joins, and waits for a process that never does

# The verdict on each: its cause, its culprits, and the line of its site.
VERDICTS = {
    "device_banner_before_initialize": ("error", [], 11),
    "driver_is_not_process_zero": ("absent", [], 32),
    "each_host_pads_to_own_longest": ("mismatch", [], 24),
    "gather_root_out_of_range": ("error", [], 17),
    "insitu_fetch_on_root_only": ("absent", [0], 10),
    "ising_root_sends_to_itself": ("cycle", [0], 22),
    "last_rank_one_batch_short": ("absent", [2], 25),
    "live_points_in_arrival_order": ("absent", [0], 21),
    "loader_worker_joins_again": ("mismatch", [1], 12),
    "mapped_function_raises_on_worker": ("error", [2], 10),
    "noise_map_reduce_discarded": ("none", [], None),
    "packing_fails_on_root": ("error", [0], 13),
    "process_id_left_as_text": ("error", [], 17),
    "process_ids_restart_in_each_slice": ("mismatch", [2], 14),
    "psum_in_coordinator_script_only": ("absent", [0], 16),
    "restore_with_saved_topology": ("error", [], 32),
    "seed_bcast_meets_pool_release": ("absent", [0], 13),
    "sr_centres_with_local_mean": ("none", [], None),
    "ssend_parts_meet_mprobe": ("cycle", [], 18),
    "training_started_on_one_host": ("absent", [1], 14),
}
# Where that is not what the author expected.
SHORTFALLS = {
    "psum_in_coordinator_script_only": "of two ranks, the one that issues the call is named, and not the other",
    "sr_centres_with_local_mean": "only a comparison with a run on one process could show this",
}


def run(program, source, folder):
    """Run a version of the program in a new folder, and return its report."""
    folder.mkdir()
    (folder / "job.py").write_text(source)
    if not getattr(program, "joins", False):
        with contextlib.chdir(folder):
            return run_script(folder / "job.py", program.ranks, program.runtime, program.devices)
    coordinator = f"COORDINATOR={free_address()}"
    flags = ["--abort", "--timeout", TIMEOUT if source == program.source and program.plain == "hang" else 60]
    with launched(folder, [["env", coordinator, *mpiexec(program.ranks), *record(*flags)]], program.devices) as [job]:
        job.wait(200)
        eventually(lambda: has_ended(folder))
    return allranks.load(folder / "trace")


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda program: program.name)
def program(request, tmp_path_factory):
    request.param.skip_unless_installed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))  # for its checkpoints
        yield request.param


@pytest.fixture(scope="module")
def report(program, tmp_path_factory):
    return run(program, program.source, tmp_path_factory.mktemp("reported") / "faulty")


def test_a_program_keeps_its_verdict(program, report):
    assert (report.cause, report.culprits, report.site and report.site.line) == VERDICTS[program.name], str(report)


def test_the_verdict_is_one_that_its_author_expected(program, report, request):
    if reason := SHORTFALLS.get(program.name):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    assert report.cause in program.cause, str(report)
    program.check_wording(report)
    if program.culprits:
        assert report.culprits == program.culprits, str(report)
    if report.cause != "none":
        assert program.path.read_text().splitlines()[report.site.line - 1].endswith("# HERE"), str(report)


def test_its_fix_mends_it(program, tmp_path):
    source = program.path.read_text().partition("\n")[2]
    for wrong, right in program.fixes:
        assert source.count(wrong) == 1
        source = source.replace(wrong, right)
    if "expected" in source:
        source += "\nif 'result' in globals():\n    np.testing.assert_allclose(result, expected, rtol=1e-4)\n"
    mended = run(program, source, tmp_path / "fixed")
    assert mended.cause == "none" and "discarded" not in str(mended), str(mended)

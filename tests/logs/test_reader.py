"""The samples are real output of mpi4jax 0.9 under MPICH, and of jax 0.12 on CPU devices."""

import base64
import bz2
import contextlib
import gzip
import lzma
import random
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.readers.logs import calls, text
from allranks.readers.logs.reader import read_logs
from tests.logs.conftest import outcome
from tests.logs.simulation import allreduce, bcast, simulate

SAMPLES = Path(__file__).with_name("samples")
HANG = (SAMPLES / "early_stop.log").read_text()
RECORDS = re.findall(r"r\d \| \w{8} \| MPI_Allreduce (?:with \d+ items|done .*?\))", HANG)
STOPPED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 ***"
STUCK = (SAMPLES / "xla_stuck.log").read_text()
WITHDRAWN = (SAMPLES / "xla_withdrawn.log").read_text()


def described(cell, rank):
    return [cell.call(rank, event).describe() for event in cell.ranks[rank].events]


def noted(cell, words):
    return any(words in note for note in diagnose(cell).notes)


def log_of(*programs, seed=0):
    return simulate(programs, seed)


def by_rank(lines):
    return [[line for line in lines if line.startswith(f"r{rank} ")] for rank in range(3)]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("early_stop", ("blocked", [1])),
        ("sizes_differ", ("mismatch", [1])),
        ("wrong_tag", ("mismatch", [])),
        ("ring", ("cycle", [])),
        ("xla_stuck", ("runtime", [])),
        ("every_call", ("none", [])),
        ("rooted", ("none", [])),
        ("pipeline", ("none", [])),
    ],
)
def test_a_real_log_gets_its_verdict(sample, expected):
    assert outcome(read_logs([SAMPLES / f"{sample}.log"])) == expected


def test_every_call_of_mpi4jax_is_read_with_its_arguments_and_wildcards_are_resolved():
    cell = read_logs([SAMPLES / "every_call.log"])
    assert diagnose(cell).notes == ()
    assert described(cell, 1) == [
        "Allreduce 5 items",
        "Bcast 5 items root 1",
        "Allgather 5 items",
        "Alltoall 5 items",
        "Barrier",
        "Gather 5 items root 0",
        "Scatter 5 items root 0",
        "Reduce 5 items root 2",
        "Scan 5 items",
        "Sendrecv 5 items to rank 2 tag 0",
        "Sendrecv 5 items from rank 0 tag 0",
        "Recv 5 items from rank 0 tag 7",
    ]


def test_the_arguments_of_older_versions_are_read(read):
    arguments = [
        "Bcast -> 2 with 6 items",
        "Scatter -> 1 sending 9, receiving 3 items",
        "Send -> 1 with tag 4 and 2 items",
    ]
    cell = read([f"r0 | MPI_{call}" for call in arguments])
    assert described(cell, 0) == ["Bcast 6 items root 2", "Scatter 3 items root 1", "Send 2 items to rank 1 tag 4"]


def labelled(form):
    return lambda lines: [form.format(line[1]) + line for line in lines]


def early_spelling(lines):
    lines = [re.sub(r"\w{8} \| (\w+) (with .*)", r"\1 START \2. 9462->9463", line) for line in lines]
    return [re.sub(r"\w{8} \| (\w+) done.*", r"\1 DONE  with 1 items. 9462->9463", line) for line in lines]


DISGUISES = {
    "the early spelling": early_spelling,
    "srun -l": labelled(" {}: "),
    "--tag-output": labelled("[1,{}]<stdout>:"),
    "colours": lambda lines: [f"\x1b[1;32m{line[:2]}\x1b[0m{line[2:]}" for line in lines],
    "progress bars": lambda lines: "".join(f"\r 40%|██  | 4/10 [00:01<00:02]{line}7 r1| step\n" for line in lines),
    "one line": "".join,
    "CRLF": "\r\n".join,
    "CR": "\r".join,
    "pasted spaces": lambda lines: [line.replace(" ", "\xa0") for line in lines],
    "UTF-16": lambda lines: "\n".join(lines).encode("utf-16"),
    "a byte order mark": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "zeros and stray bytes": lambda lines: b"\0\0\xff\n".join(map(str.encode, lines)),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
    "bzip2": lambda lines: bz2.compress("\n".join(lines).encode(), 3),
    "xz": lambda lines: lzma.compress("\n".join(lines).encode()),
    "a lost line": lambda lines: lines[:20] + lines[21:],
    "one rank after another": lambda lines: [line for own in by_rank(lines) for line in own],
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_a_log_in_any_form_gives_the_clean_result(read, disguise, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 301)
    finding = diagnose(read(disguise(RECORDS), [STOPPED])).findings[0]
    assert (finding.sides, finding.position) == (diagnose(read(HANG)).findings[0].sides, 8)


def test_no_tail_of_a_hang_names_another_rank(read):
    for length in range(5, len(RECORDS)):
        assert outcome(read([*RECORDS[-length:], STOPPED])) in [("blocked", [1]), ("none", [])]


def test_files_that_begin_at_different_calls_do_not_decide_and_say_what_would(read):
    first, second, third = by_rank(RECORDS)
    assert outcome(read(first, second, third, [STOPPED])) == ("blocked", [1])
    cell = read(first[-4:], second[-9:], third[-7:], [STOPPED])
    assert outcome(cell) == ("none", [])
    assert diagnose(cell).loose_end == "the calls in the log could not be compared"
    assert noted(cell, "Pass the whole log")
    assert noted(cell, "At its end, ranks 0,2 are in MPI_Allreduce of 1 item.")


STEP = [allreduce(1), allreduce(1), bcast(2), allreduce(144), allreduce(12)]


@pytest.mark.parametrize("device", ["GPU", "XPU"])
def test_the_calls_of_an_accelerator_are_read_with_their_arguments(read, device):
    cell = read(re.sub(r"(MPI_\w+)", rf"\1 ({device})", (SAMPLES / "wrong_tag.log").read_text()))
    assert diagnose(cell).findings[0].summary == "rank 1 waits for tag 1, but rank 0 sent tag 0"
    assert noted(cell, f"line 3 | r1 | USgNQ2Hp | MPI_Recv ({device}) <- 0")


def test_broadcasts_of_one_line_are_complete_once_all_ranks_have_written_them(read):
    both = [f"r{rank} | MPI_Bcast -> 0 with 2 items" for rank in (0, 1)]
    assert outcome(read(both * 2)) == ("none", [])
    assert outcome(read([*both, both[1], STOPPED])) == ("blocked", [0])
    assert outcome(read([*both, "r0 | MPI_Allreduce START with 1 items. 12->34", STOPPED])) == ("blocked", [1])


def test_calls_on_several_communicators_are_not_compared(read):
    overlapping = read_logs([SAMPLES / "subcommunicators.log"])
    first, second, _ = by_rank(log_of(*[[allreduce(5), allreduce(3), allreduce(3)] * 5] * 2))
    only_some = read(first, second, by_rank(log_of(*[[allreduce(5)] * 5] * 3))[2])
    for cell in (overlapping, only_some):
        assert outcome(cell) == ("none", [])
        assert noted(cell, "sub-communicators")


def test_an_mpi_error_on_stderr_names_its_rank(read):
    out = [f"r{rank} | abcdefg{rank} | MPI_Allreduce with 5 items" for rank in (0, 1)]
    cell = read(out, ["r1 | MPI_Allreduce returned error code 15: b'MPI_ERR_OP' - aborting"])
    assert outcome(cell) == ("error", [1])
    assert "error code 15" in diagnose(cell).findings[0].summary


def test_the_receiver_of_a_truncated_message_is_not_blamed(read):
    cell = read(["r1 | MPI_Allreduce returned error code 15: b'MPI_ERR_TRUNCATE: message truncated' - aborting"])
    assert outcome(cell) == ("mismatch", [])


def test_a_withdrawn_warning_is_a_note_that_does_not_vouch_for_the_job(read):
    cell = read(WITHDRAWN)
    assert outcome(cell) == ("none", [])
    assert noted(cell, "withdrew 2 warnings") and noted(cell, "does not show that the job is healthy")


@pytest.mark.parametrize("form", ["{}: ", "[{}] ", "[1,{}]<stderr>:", "[prterun-node-77@1,{}]<stderr>: "])
def test_one_rank_does_not_withdraw_the_warning_of_another(read, form):
    warning, withdrawal = WITHDRAWN.splitlines()[2:4]
    cell = read([form.format(3) + warning, form.format(1) + warning, form.format(3) + withdrawal])
    assert [rank for rank, seen in cell.ranks.items() if seen.messages] == [1]
    assert list(cell.ranks) == [1, 3]
    assert outcome(cell) == ("runtime", [])


def test_warnings_that_share_a_line_are_told_apart(read):
    assert outcome(read(WITHDRAWN.replace("\n", ""))) == ("none", [])
    assert outcome(read(WITHDRAWN.replace("\n", "") + STUCK.splitlines()[1].replace("-1088", "-77"))) == ("runtime", [])


def test_a_long_log_keeps_only_its_last_calls_and_still_counts_them_all(read, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 90)
    cell = read(log_of(STEP * 41, STEP * 41, STEP * 40), [STOPPED])
    assert [len(seen.events) for seen in cell.ranks.values()] == [30, 30, 30]
    assert outcome(cell) == ("blocked", [2])
    assert diagnose(cell).findings[0].position == 201
    assert noted(cell, "only the last 30 calls")


def test_a_cut_archive_is_read_as_far_as_it_goes(read):
    noise = base64.encodebytes(random.Random(0).randbytes(2_000_000))  # decompressors give nothing of a small one
    cell = read(gzip.compress(HANG.encode() + noise, compresslevel=1)[:-300], [STOPPED])
    assert outcome(cell) == ("none", [])
    assert "wait for rank 1" in diagnose(cell).loose_end
    assert noted(cell, "unpacked only in part")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\x7fELF\0\0\1", "A log must be text"),
        pytest.param(HANG.encode("utf-16-le"), "saved as UTF-8", id="UTF-16 without a mark"),
        (gzip.compress(b"It was a dark night, and the job hung.\n", mtime=0), "no trace, and holds no line"),
        (b"\x1f\x8bnot an archive", "damaged archive"),
        (b"epoch 1: loss 0.3\n", r"no trace, and holds no line.*Slurm.*XLA.*MPI4JAX_DEBUG=1"),
        (b"r99999 | MPI_Barrier\n", "at most 16384 ranks"),
    ],
)
def test_an_unusable_file_says_why(read, content, words):
    with pytest.raises(AllranksError, match=words):
        read(content)


def test_a_missing_file_a_folder_a_script_and_too_much_input_say_so(read, tmp_path, monkeypatch):
    with pytest.raises(AllranksError, match="No such file"):
        read_logs([tmp_path / "missing.log"])
    with pytest.raises(AllranksError, match="is a folder"):
        read_logs([tmp_path])
    (tmp_path / "train.py").write_text("print('Barrier timed out. Id: a.')\n")
    with pytest.raises(AllranksError, match="is a Python script"):
        read_logs([tmp_path / "train.py"])
    monkeypatch.setattr(text, "MAX_BYTES", 100)
    with pytest.raises(AllranksError, match="tail -c"):
        read(HANG)


LINES = [line for path in sorted(SAMPLES.rglob("*.log")) for line in path.read_bytes().splitlines(keepends=True)]
SCRAPS = [
    b"r7 | MPI_Recv",
    b" DONE",
    b" START",
    b" (9999999999 items, root=-5)",
    b" -> 99999 (tag 1, -3 items)",
    b"\xff",
]


def damaged_file(lines):
    """Takes lines, each with a number. If that is from 1 to 29, so many bytes are cut off the line's end."""
    return b"".join(line[:-cut] if 0 < cut < 30 else line for line, cut in lines)


@settings(derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.tuples(st.sampled_from(LINES + SCRAPS), st.integers(0, 120)), max_size=25), max_size=3))
def test_any_mixture_of_lines_gives_a_verdict_or_a_plain_error(read, files):
    with contextlib.suppress(AllranksError):
        cell = read(*map(damaged_file, files))
        assert set(outcome(cell)[1]) <= set(range(cell.size))

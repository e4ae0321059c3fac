"""What is kept of the ranks' output, and how it folds. No ranks run here."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allranks.cluster.output import messages
from allranks.cluster.output.folding import Item, as_text, fold
from allranks.cluster.output.markup import as_bundle, left_for_the_end
from allranks.cluster.output.output import Output
from allranks.cluster.output.screens import Terminal, labelled
from allranks.english import label
from allranks.protocol.displays import ClearOutput, Display, as_line

MARKER = "\x1e!"
RED, END, UP = "\x1b[31m", "\x1b[0m", "\x1b[A"


@pytest.fixture
def output(tmp_path):
    return Output(MARKER, tmp_path / "cell")


def shown(output):
    return [(folded.ranks, folded.item.text) for folded in output.folded()]


def lines(output):
    """Without the sentence that names the files."""
    return [line.partition(" Until the ranks stop")[0] for line in as_text(output.parts()).splitlines()]


def write(output, rank, stdout="", stderr=""):
    output.add(rank, stdout.encode(), stderr.encode())


def display(data, **fields):
    return as_line(MARKER, Display({"text/plain": data} if isinstance(data, str) else data, **fields))


def clear(number, wait=False):
    return as_line(MARKER, ClearOutput(number, wait))


def counting(count, width=0):
    return "".join(f"{n}{'x' * width}\n" for n in range(count))


def test_lines_fold_across_ranks_and_keep_each_ranks_order():
    lines = {0: "a x b", 1: "a b", 2: "y a b b"}
    folded = fold({rank: [Item("stdout", word) for word in text.split()] for rank, text in lines.items()})
    assert [(f.ranks, f.item.text) for f in folded] == [
        ([2], "y"),
        ([0, 1, 2], "a"),
        ([0], "x"),
        ([0, 1, 2], "b"),
        ([2], "b"),
    ]


def test_a_progress_bar_and_a_character_split_across_reads_come_out_whole(output):
    for chunk in (b"\r 10%", b"\r 90%", b"\r100% \xe2\x96", b"\x88"):
        output.add(0, b"", chunk)
    assert shown(output) == [([0], "100% █")]


def test_gloos_greetings_are_left_out_even_when_its_threads_mix_them(output):
    ending = " peer ranks. Expected number of connected peer ranks is : "
    output.add(0, f"[Gloo] Rank [Gloo] Rank 01 is connected to 3{ending} is connected to 3{ending}3\n".encode(), b"")
    output.add(0, f"3\n7\n[Gloo] Rank 2 is connected to 3{ending}3\n\n".encode(), b"")
    assert shown(output) == [([0], "7"), ([0], "")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a{RED}b\nc\n\nd\x1b[me", [f"a{RED}b{END}", f"{RED}c{END}", "", f"{RED}d{END}e"]),
        ("\x1b[31;01ma\x1b[22mb\x1b[39mc", [f"\x1b[1;31ma{END}{RED}b{END}c"]),
        ("\x1b[38;2;0;1;0ma\x1b[0;48:5:9mb", [f"\x1b[38;2;0;1;0ma{END}\x1b[48;5;9mb{END}"]),
        ("\x1b[8;38;5;999ma\x1b[38;2;1mb\x1b[>4;2mc", ["abc"]),
        (f"{RED}10%\r20%", [f"{RED}20%{END}"]),
        ("\x1b]0;title\aa \x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", ["a link"]),
        ("a\x1b]52;c;never ended\nb", ["a", "b"]),
        ("a\n\x1b[2J\x1b[H\x1b[?25l\x1bc\x1b(B\x1b[6n\x1bP$q\x1b\\\x1b[9;9Hb\a", ["a", "b"]),
        ("a\x00\x9b\u202e", [r"a\x00\x9b\u202e"]),
        ("ab\b\bc\r\nold\x1b[2K\x1b[Gnew\x1b[K", ["c", "new"]),
        ("a\nb\nc\n\x1b[2F\x1b[Jd", ["a", "d"]),
        ("\x1b[99999Aa", ["a"]),
    ],
)
def test_colours_stay_within_their_lines_and_other_sequences_are_obeyed_or_dropped(text, expected):
    assert labelled([0, 1], text) == "".join(f"[ranks 0-1] {line}\n" for line in expected)


def test_a_colour_stays_with_its_rank_and_stream_and_lines_that_look_alike_fold(output):
    write(output, 0, f"{RED}same\nred\n", "plain\n")
    write(output, 1, f"\x1b[0;31msa{END}{RED}me{END}\nred\n")
    assert shown(output) == [([0, 1], f"{RED}same{END}"), ([0], f"{RED}red{END}"), ([0], "plain"), ([1], "red")]


PIECES = ["a", "é", "\n", "\r", "\b", "\x1b", "[", "]", "1", "m", "\a", RED, END, UP, "\x1b[K", display("d"), "\x1e"]


@given(st.lists(st.sampled_from(PIECES), max_size=30), st.integers(1, 7))
def test_the_size_of_the_reads_changes_nothing_and_only_colours_come_out(pieces, size):
    output, data = Output(MARKER, None), "".join(pieces).encode() + b"\n"
    output.add(0, data, b"")
    for at in range(0, len(data), size):
        output.add(1, data[at : at + size], b"")
    for ranks, text in shown(output):
        assert ranks == [0, 1]
        assert "".join(piece.partition("m")[2] for piece in f"m{text}".split("\x1b[")).isprintable()


def test_nested_bars_are_two_lines_and_then_one(output):
    write(output, 0, stderr=f"\router 0\n\rinner 0{UP}\n\rinner 1{UP}")
    write(output, 0, "print\n", f"\router 1\n\rinner 2{UP}")
    assert lines(output) == ["[rank 0] print", "[rank 0] outer 1", "[rank 0] inner 2"]
    write(output, 0, stderr=f"\n\r       {UP}\router 2\n")
    assert lines(output) == ["[rank 0] print", "[rank 0] outer 2"]


def test_clearing_takes_both_streams_of_one_rank_only(output):
    for rank in (0, 1):
        write(output, rank, counting(1 if rank else 500) + display("d"), "warning\nbar")
    write(output, 0, clear(7) + "new\n", clear(7))
    assert lines(output) == ["[rank 0] new", "[rank 1] 0", "[rank 1] d", "[rank 1] warning", "[rank 1] bar"]


def test_clearing_with_wait_keeps_the_old_until_something_new_comes(output):
    write(output, 0, "old\n" + clear(1, wait=True), clear(1, wait=True))
    assert lines(output) == ["[rank 0] old"]
    write(output, 0, stderr="new\n")
    assert lines(output) == ["[rank 0] new"]


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("stderr_is_ahead", [False, True])
def test_clearing_does_not_depend_on_which_stream_is_read_first(output, wait, stderr_is_ahead):
    stdout, stderr = (f"old\n{clear(1, wait)}{name}\n" for name in ("out", "err"))
    if stderr_is_ahead:
        write(output, 0, stderr=stderr)
    write(output, 0, display("old", id="a", update=True) + stdout, "" if stderr_is_ahead else stderr)
    assert sorted(lines(output)) == ["[rank 0] err", "[rank 0] out"]


def test_a_stream_that_has_missed_a_clearing_prints_on(output):
    write(output, 0, stderr=clear(5))
    write(output, 0)
    write(output, 0, "seen\n")
    assert lines(output) == ["[rank 0] seen"]


def test_an_update_replaces_its_display_in_place_and_equal_ones_fold(output):
    for rank in (0, 1, 2):
        write(output, rank, display("a", id=f"id{rank}") + "after\n")
        write(output, rank, display("c" if rank == 2 else "b", id=f"id{rank}", update=True))
    assert lines(output) == ["[ranks 0-1] b", "[rank 2] c", "[ranks 0-2] after"]


def test_many_displays_leave_the_last_ones_and_those_that_are_updated(output):
    for rank in (0, 1):
        write(output, rank, display("status", id="s"))
        for n in range(60):
            write(output, rank, display(str(n)) + display(f"at {n}", id="s", update=True))
    assert lines(output) == [
        "[ranks 0-1] at 59",
        "... Left out: 11 displays of ranks 0-1.",
        *(f"[ranks 0-1] {n}" for n in range(11, 60)),
    ]


def test_a_display_that_is_left_out_counts_once_however_often_it_is_updated(output):
    for update in (False, True, True):
        write(output, 0, "".join(display(str(n), id=str(n), update=update) for n in range(60)))
    assert lines(output)[0] == "... Left out: 10 displays of rank 0."


def test_the_figures_of_many_ranks_are_bounded_together(output):
    for rank in range(3):
        write(output, rank, "".join(display({"text/html": f"{rank} {n}"}) for n in range(40)))
    assert lines(output)[0] == "... Left out: 20 displays of rank 0."
    assert len(lines(output)) == 101


def test_a_garbled_or_huge_display_costs_only_itself(output, monkeypatch):
    monkeypatch.setattr(messages, "LARGEST_DISPLAY", 1 << 20)
    write(output, 0, f'{MARKER}{{"data": native\n' + display("x" * (2 << 20)) + "after\n")
    assert [text for _, text in shown(output)] == [
        "(a display was garbled by other output)",
        "(a display of more than 1 MB was left out)",
        "after",
    ]


def test_a_flood_is_shortened_and_the_whole_of_it_is_in_the_named_file(output, tmp_path):
    flood, file = counting(100_000).encode(), tmp_path / "cell-rank-0.txt"
    for at in range(0, len(flood), 70_001):
        output.add(0, flood[at : at + 70_001], b"")
    assert as_text(output.parts()).splitlines() == [
        *(f"[rank 0] {n}" for n in range(150)),
        f"... Left out: 99,800 lines of rank 0. Until the ranks stop, the whole text is in {file}",
        *(f"[rank 0] {n}" for n in range(99_950, 100_000)),
    ]
    assert file.read_bytes() == flood


@pytest.mark.parametrize("width", [0, 300, 1900])
@pytest.mark.parametrize("counts", [(1000, 1000), (1000, 1001), (1000, 180), (190, 190, 1000)])
def test_one_cut_has_one_notice_whose_counts_add_up(output, counts, width):
    for rank, count in enumerate(counts):
        write(output, rank, counting(count, width))
    [notice] = [part for part in output.parts() if isinstance(part, str)]
    missing = {}
    for rank, count in enumerate(counts):
        seen = sum(rank in part.ranks for part in output.parts() if not isinstance(part, str))
        missing.setdefault(count - seen, []).append(rank)
    amounts = [f"{count:,} lines of {label(ranks)}" for count, ranks in missing.items() if count]
    assert notice.startswith(f"... Left out: {', '.join(amounts)}. Until")
    assert len(as_text(output.parts())) < 41_000


def test_many_different_counts_are_given_as_a_range(output):
    for rank in range(8):
        write(output, rank, counting(1000 + rank))
    assert "... Left out: 800 to 807 lines of each of ranks 0-7." in lines(output)


def test_a_long_line_is_cut_by_what_can_be_seen_of_it(output):
    write(output, 0, f"{RED}a{END}b" * 1000 + "\n")
    assert lines(output) == ["[rank 0] " + f"{RED}a{END}b" * 1000]
    for _ in range(100):
        write(output, 0, RED + "x" * 10_000)
    assert lines(output)[1:] == [f"[rank 0] {RED}{'x' * 2000}{END} ...", "... Left out: the ends of long lines."]


def test_a_full_disk_costs_only_the_overflow_file(output, tmp_path):
    (tmp_path / "cell-rank-0.txt").symlink_to("/dev/full")
    write(output, 0, "line\n" * 10_000)
    assert lines(output)[150].endswith("The whole text could not be kept: No space left on device.")
    assert lines(output)[-1] == "[rank 0] line"


def test_one_display_holds_text_as_text_and_figures_and_html_as_such(output):
    write(output, 0, f"\x1b[1;38;5;196m<i>{END}\n" + display({"text/html": "<b>bold</b>"}))
    write(output, 0, display({"image/png": '"AAAA'}, metadata={"image/png": {"width": 30}}))
    write(output, 0, display({"text/html": "<script>once()</script>"}) + display({"text/markdown": "# Title"}))
    markup = as_bundle(output.parts())["text/html"]
    assert '<span style="font-weight:bold;color:#ff0000">&lt;i&gt;</span>' in markup
    assert "<b>bold</b>" in markup
    assert '<img src="data:image/png;base64,&quot;AAAA" width="30">' in markup
    assert "once()" not in markup
    assert len(left_for_the_end(output.parts())) == markup.count("once the cell has ended") == 2


def test_a_terminal_clears_nothing_and_prints_everything_once_across_pauses(tmp_path):
    printed = io.StringIO()
    screen = Terminal(printed)
    for text in (f"{RED}a\n{clear(1)}unfinished", "", f"b{END}\n{counting(300)}"):
        write(screen.open(MARKER, tmp_path), 0, text)
        screen.close()
    expected = [f"{RED}{text}{END}" for text in ("a", "unfinished", "b")] + counting(300).split()
    assert printed.getvalue().splitlines() == [f"[rank 0] {line}" for line in expected]


def test_a_terminal_folds_within_a_batch_and_prints_a_late_rank_on_its_own(tmp_path):
    printed = io.StringIO()
    output = Terminal(printed).open(MARKER, tmp_path)
    for batch in ([0, 1], [2]):
        for rank in batch:
            write(output, rank, "same\n")
        output.drain()
    assert printed.getvalue() == "[ranks 0-1] same\n[rank 2] same\n"

from allranks.cluster.output.output import HEAD_LINES, TAIL_LINES, Item, Output, fold


def shown(output):
    return [(folded.ranks, folded.item.text) for folded in output.folded()]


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


def test_a_progress_bar_and_a_character_split_across_reads_come_out_whole(tmp_path):
    output = Output("\x1e!", tmp_path / "cell")
    for chunk in (b"\r 10%", b"\r 90%", b"\r100% \xe2\x96", b"\x88"):
        output.add(0, b"", chunk)
    assert shown(output) == [([0], "100% █")]


def test_a_flood_is_shortened_and_the_whole_of_it_is_in_the_named_file(tmp_path):
    output, flood = Output("\x1e!", tmp_path / "cell"), "".join(f"{n}\n" for n in range(100_000)).encode()
    for at in range(0, len(flood), 70_001):
        output.add(0, flood[at : at + 70_001], b"")
    texts = [text for _, text in shown(output)]
    assert texts == [
        *map(str, range(HEAD_LINES)),
        "... 99,800 lines left out ...",
        *map(str, range(100_000 - TAIL_LINES, 100_000)),
    ]
    assert str(tmp_path / "cell-rank-0.txt") in output.whereabouts()
    assert (tmp_path / "cell-rank-0.txt").read_bytes() == flood


def test_a_full_disk_costs_only_the_overflow_file(tmp_path):
    (tmp_path / "cell-rank-0.txt").symlink_to("/dev/full")
    output = Output("\x1e!", tmp_path / "cell")
    output.add(0, b"line\n" * 10_000, b"")
    assert (
        output.whereabouts() == "Output was shortened, and the whole of it could not be kept: No space left on device."
    )
    assert shown(output)[-1] == ([0], "line")


def test_gloos_greetings_are_left_out_even_when_its_threads_mix_them(tmp_path):
    output = Output("\x1e!", tmp_path / "cell")
    ending = " peer ranks. Expected number of connected peer ranks is : "
    output.add(0, f"[Gloo] Rank [Gloo] Rank 01 is connected to 3{ending} is connected to 3{ending}3\n".encode(), b"")
    output.add(0, f"3\n7\n[Gloo] Rank 2 is connected to 3{ending}3\n\n".encode(), b"")
    assert shown(output) == [([0], "7"), ([0], "")]

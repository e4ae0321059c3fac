"""Say what the runs did to each other's files, and whose remain."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from allranks.english import joined, listed, size_text
from allranks.frontends.cli.commands.diff.files import SharedFiles
from allranks.protocol.file_uses import MOST_KEPT_BYTES, folders_above

_START_AFRESH = "have the script start afresh each time, as by an argument after `--` that turns its resumption off"


def names(files: SharedFiles, paths: set[str], alike: Collection[str] = ()) -> str:
    """List files. A folder that the runs have made stands for several, if all others in it are `alike`."""
    whole = files.new_folders
    for other in files.standing.difference(paths, alike):
        whole.difference_update(folders_above(other))
    by_name = defaultdict(list)
    for path in paths:
        folders = [f"{folder}/" for folder in folders_above(path) if folder in whole]
        by_name[folders[-1] if folders else path].append(path)
    shown = [name if len(own) > 1 else own[0] for name, own in by_name.items()]
    return listed(sorted(name.removeprefix(os.path.join(os.getcwd(), "")) for name in shown))


def _found_by_second(files: SharedFiles) -> str:
    if read := files.second.read:
        return f"read {names(files, read, files.first.written)}, which the first had written"
    left = (files.first.written or files.first.new_folders) & files.own
    return f"found {names(files, left)}, which the first had left"


def on_reading(files: SharedFiles) -> Iterator[str]:
    if files.second.read:
        yield f"The second run {_found_by_second(files)}."


def on_starting_afresh(files: SharedFiles, number: int) -> str:
    """For a second run that went another way than run `number`, which did not find the first run's files."""
    return (
        f"The script depends on its own files, as when it resumes from a checkpoint: the second run "
        f"{_found_by_second(files)}. So the verdict is on run {number} in its place, which found the files as the "
        f"first did. To spare that run, {_START_AFRESH}."
    )


def unlike_start(files: SharedFiles) -> str:
    """Completes "no finding, but ..."."""
    return f"the runs did not start alike: the second {_found_by_second(files)}"


def on_unlike_start() -> str:
    return (
        "The script seems to resume from its own files, and those could not be set aside. So a difference would say "
        f"nothing about the sharding. To compare the runs, {_START_AFRESH}."
    )


def on_no_further_run(files: SharedFiles, at_risk: set[str]) -> str:
    return (
        f"The script was not run again to learn more, since that would overwrite {names(files, at_risk)}, of which no "
        f"copy could be kept. Have it write less than {size_text(MOST_KEPT_BYTES)}, or give TMPDIR more room."
    )


def on_what_remains(files: SharedFiles) -> Iterator[str]:
    first, second, undoing = files.first, files.second, files.undoing
    of_both = first.written & second.extended
    overwritten = (first.written & second.written) - of_both
    of_first = first.written - second.changed
    perhaps_read = ", which the second may have read" if of_first - second.read else ""
    clauses = {
        "{} of the first run" + perhaps_read: of_first,
        "{} of the second run, in place of the first's": overwritten,
        "{} of the second run": second.written - first.written,
        "{} of both runs together": of_both,
    }
    remaining = []
    for words, paths in clauses.items():
        if intact := paths - undoing.spoilt - undoing.left:
            remaining.append(words.format(names(files, intact)))
    sentences = []
    if remaining:
        sentences.append(f"These files remain: {'; '.join(remaining)}.")
    if doubtful := files.standing - files.own:
        sentences.append(f"Another program may have written {names(files, doubtful)} meanwhile.")
    if undoing.undone:
        otherwise = " otherwise" if undoing.spoilt or undoing.left else ""
        sentences.append(f"What the further runs wrote was{otherwise} undone.")
    if sentences:
        yield joined(" ", sentences)
    yield from _on_undoing(files)


def _on_undoing(files: SharedFiles) -> Iterator[str]:
    undoing = files.undoing
    if undoing.spoilt:
        yield (
            f"Changed by a further run, which ends early or rounds otherwise, and could not be put back: "
            f"{names(files, undoing.spoilt)}. Run the script again for a whole result."
        )
    if undoing.left:
        yield (
            f"Changed during a further run, and left so in case that is another program's work: "
            f"{names(files, undoing.left)}. If it is the script's, that run ended early or rounded otherwise."
        )
    if undoing.saved:
        yield f"Copies of {names(files, undoing.saved)} from before or after a further run are in {undoing.folder}."
    if not undoing.is_complete:
        yield "The folders hold too many files to look at all. What native libraries wrote may have gone unseen."

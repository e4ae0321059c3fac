"""Where the `allranks` command puts a verdict: the terminal, and the files that its flags name."""

from __future__ import annotations

import argparse
import json
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from allranks.errors import AllranksError
from allranks.verbose import tolerate

if TYPE_CHECKING:
    from allranks.report import Report


def text_stream(arguments: argparse.Namespace) -> TextIO:
    """With `--json -`, stdout is kept for the JSON alone."""
    return sys.stderr if arguments.json == "-" else sys.stdout


def check_destinations(arguments: argparse.Namespace) -> None:
    """Before the run, so that a typing error does not cost its result."""
    for name in (arguments.json, arguments.html, arguments.perfetto):
        if name not in (None, "-") and (os.path.isdir(name) or not os.access(Path(name).parent, os.W_OK)):
            raise AllranksError(f"Cannot write {name}. Give a file in a folder that exists and is writable.")


def check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise AllranksError(f"Cannot write the trace to {folder}: {existing} is not a writable folder. Choose another.")


def say(text: object, arguments: argparse.Namespace) -> None:
    stream = text_stream(arguments)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # the reader has seen enough, as `head` does; Python would try again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write_files(report: Report, arguments: argparse.Namespace) -> None:
    from allranks.report import as_json, evidence_of

    if arguments.json:
        _write(arguments.json, [json.dumps(as_json(report), indent=2), "\n"])
    if arguments.html:
        from allranks.views.page import page

        _write(arguments.html, [page(*evidence_of(report))])
    if arguments.perfetto:
        from allranks.views.perfetto import Export

        export = Export(*evidence_of(report))
        _write(arguments.perfetto, export.text())
        if export.left_out:
            print(f"allranks: {arguments.perfetto} {export.left_out}", file=sys.stderr)


def _write(name: str, pieces: Iterable[str]) -> None:
    try:
        if name == "-":
            sys.stdout.writelines(pieces)
        else:
            with _open_private(name) as file:
                file.writelines(pieces)
    except OSError as error:
        raise AllranksError(f"Cannot write {name}: {error.strerror}. Choose another file.") from None


def _open_private(name: str) -> TextIO:
    """An export holds source lines and values, so only its owner may read it, as with a trace."""
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # and not a pipe or /dev/null
        # Some file systems have no modes, and a file that is someone else's keeps the one that they chose.
        with tolerate(f"make {name} private", OSError):
            os.fchmod(descriptor, 0o600)
    return open(descriptor, "w", encoding="utf-8", errors="replace")

"""The `allranks` command. Each subcommand imports only what it needs: `record` runs inside the user's job."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

from allranks.errors import AllranksError
from allranks.log import be_verbose

if TYPE_CHECKING:
    from allranks.report import Report

NO_FINDING, FINDING, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AllranksError(f"{message}. See `{self.prog} --help`.")


class _ShowVersion(argparse.Action):
    """argparse's own action would need the version on every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from allranks.protocol.version import release

        print(f"allranks {release()}")
        parser.exit()


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _file(text: str) -> str:
    if text == "-":
        raise argparse.ArgumentTypeError("only --json can write to stdout, so give a file name")
    return text


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="allranks",
        description="Name the first place where the ranks of a JAX or MPI job disagree.",
        allow_abbrev=False,  # or a recorded script's own --ver would be called ambiguous
    )
    verbose = "print the errors that allranks itself survives, from all of its processes"
    top.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version and exit")
    top.add_argument("--verbose", action="store_true", help=verbose)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        # A default here would overwrite a --verbose that stands before the command.
        sub.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help=verbose)
        return sub

    demo = command("demo", _demo, "diagnose a real hang on local ranks, and write an HTML report")
    run = command("run", _run, "run a script as one cell on fresh local ranks; its own arguments follow --")
    record = command("record", _record, "trace one rank of a job that srun or mpirun started")
    report = command("report", _report, "diagnose a trace folder, of a running or ended job, or log files")
    peek = command("peek", _peek, "diagnose a job that hangs now and was never recorded, from its stacks")
    doctor = command("doctor", _doctor, "check that collectives work here at all")

    program = run.add_mutually_exclusive_group(required=True)
    program.add_argument("script", type=Path, nargs="?")
    program.add_argument("-m", dest="module", help="run a module, as python -m does")
    for sub in (run, doctor):
        sub.add_argument("-n", type=int, default=2, help="the number of ranks (default: 2)")
    run.add_argument("--devices", type=int, metavar="D", help="devices per rank (default: as the script sets, or 1)")
    doctor.add_argument("--devices", type=int, default=1, metavar="D", help="devices per rank (default: 1)")
    run.add_argument("--runtime", choices=("jax", "mpi"), default="jax", help="what connects the ranks (default: jax)")
    for sub, default in ((run, 60), (record, 300), (doctor, 20)):
        sub.add_argument(
            "--timeout",
            type=_seconds,
            default=default,
            metavar="S",
            help=f"how long a rank may wait (default: {default})",
        )
    run.add_argument("--no-guard", action="store_true", help="let ranks enter collectives that they disagree on")
    run.add_argument("--nans", action="store_true", help="stop at the first new NaN or infinity, and find its origin")
    for sub in (run, record):
        sub.add_argument("--no-values", action="store_true", help="do not compare the data that ranks must agree on")
        sub.add_argument("--deep", action="store_true", help="mark each collective inside programs (CPU only)")
        sub.add_argument("--out", type=Path, metavar="DIR", required=sub is record, help="where to store the trace")
    record.add_argument("--abort", action="store_true", help="end the job after the verdict on a hang")
    record.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    record.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")
    report.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="a trace folder, or logs; - is stdin")
    peek.add_argument("pids", type=int, nargs="*", metavar="PID", help="a rank, or a launcher such as mpiexec")
    peek.add_argument("--job", metavar="ID", help="a running Slurm job or step, on all of its nodes")
    for sub in (demo, run, report, peek):
        sub.add_argument("--json", metavar="FILE", help="write the verdict as JSON; - is stdout")
        html = "write the dashboard as one offline page"
        if sub is demo:
            html += " (default: %(default)s)"
        sub.add_argument("--html", type=_file, metavar="FILE", help=html)
    for sub in (demo, run, report):
        sub.add_argument("--perfetto", type=_file, metavar="FILE", help="write a trace that ui.perfetto.dev opens")
    peek.set_defaults(perfetto=None)
    demo.set_defaults(html="allranks-demo.html")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    script_arguments: list[str] = []
    command = next((word for word in words if not word.startswith("-")), None)
    if command == "run" and "--" in words:
        split = words.index("--")
        words, script_arguments = words[:split], words[split + 1 :]
    # The verdict quotes the user's code, which the terminal may be unable to encode. A recorded script keeps its own.
    if command != "record" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser().parse_args(words)
        arguments.script_arguments = script_arguments
        if arguments.verbose:
            be_verbose()
        return int(arguments.action(arguments))
    except AllranksError as error:
        print(f"allranks: {error}", file=sys.stderr)
        return WRONG_CALL
    except KeyboardInterrupt:
        if command == "record":  # the script must end as it would without us
            raise
        return INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    from allranks.cluster.launch.options import Options
    from allranks.cluster.output.screens import Terminal
    from allranks.cluster.scripts import module_job, script_job
    from allranks.cluster.session import Session

    if arguments.module is None:
        job = script_job(str(arguments.script), arguments.script_arguments)
    else:
        job = module_job(arguments.module, arguments.script_arguments)
    job = dataclasses.replace(job, timeout=arguments.timeout, guard=not arguments.no_guard, deep=arguments.deep)
    job = dataclasses.replace(job, values=not arguments.no_values, nans=arguments.nans)
    _check_destinations(arguments)
    if arguments.out:
        _check_folder(arguments.out)
    session = Session(Options(arguments.n, arguments.runtime, arguments.devices, for_script=True))
    try:
        session.start_cell(job, Terminal(_text_stream(arguments)))
        report = session.finish()
        if arguments.out:
            try:
                session.save(arguments.out)
            except AllranksError as error:  # the verdict is still worth having
                print(f"allranks: {error}", file=sys.stderr)
    finally:
        session.stop()
    status = _present(report, arguments)
    if status == NO_FINDING and session.interrupted:
        return INTERRUPTED
    return status


def _report(arguments: argparse.Namespace) -> int:
    from allranks.report import load_all

    _check_destinations(arguments)
    return _present(load_all(arguments.paths), arguments)


def _peek(arguments: argparse.Namespace) -> int:
    from allranks.peek.command import peek

    if bool(arguments.pids) == (arguments.job is not None):
        raise AllranksError("peek needs either process ids or --job. See `allranks peek --help`.")
    _check_destinations(arguments)
    return _present(peek(arguments.pids, arguments.job), arguments)


def _record(arguments: argparse.Namespace) -> int:
    from allranks.recording.rank import record

    argv = [*(arguments.module or []), *arguments.script]
    if arguments.module is None and argv[:1] == ["--"]:
        del argv[0]
    if not argv:
        raise AllranksError("record needs a script, or -m and a module. See `allranks record --help`.")
    options = {"timeout": arguments.timeout, "abort": arguments.abort, "deep": arguments.deep}
    return record(
        argv, is_module=arguments.module is not None, out=arguments.out, values=not arguments.no_values, **options
    )


def _demo(arguments: argparse.Namespace) -> int:
    from allranks.demo import demonstrate

    _check_destinations(arguments)
    report = demonstrate(_text_stream(arguments))
    _write_files(report, arguments)
    print(f"\nThe timeline of the hang is in {arguments.html}", file=_text_stream(arguments))
    return NO_FINDING


def _doctor(arguments: argparse.Namespace) -> int:
    from allranks.cluster.launch.options import Options
    from allranks.cluster.session import Session
    from allranks.doctor.examination import examine

    session = Session(Options(arguments.n, devices=arguments.devices))
    try:
        result = examine(session, arguments.timeout)
    finally:
        session.stop()
    print(result.text)
    return NO_FINDING if result.healthy else FINDING


def _text_stream(arguments: argparse.Namespace) -> TextIO:
    """With `--json -`, stdout is kept for the JSON alone."""
    return sys.stderr if arguments.json == "-" else sys.stdout


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Before the run, so that a typing error does not cost its result."""
    for name in (arguments.json, arguments.html, arguments.perfetto):
        if name not in (None, "-") and (os.path.isdir(name) or not os.access(Path(name).parent, os.W_OK)):
            raise AllranksError(f"Cannot write {name}. Give a file in a folder that exists and is writable.")


def _check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise AllranksError(f"Cannot write the trace to {folder}: {existing} is not a writable folder. Choose another.")


def _present(report: Report, arguments: argparse.Namespace) -> int:
    stream = _text_stream(arguments)
    try:
        print(report, file=stream, flush=True)
    except BrokenPipeError:  # the reader has seen enough, as `head` does; Python would try again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    _write_files(report, arguments)
    return FINDING if report.findings else NO_FINDING


def _write_files(report: Report, arguments: argparse.Namespace) -> None:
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
            with open(name, "w", encoding="utf-8", errors="replace") as file:
                file.writelines(pieces)
    except OSError as error:
        raise AllranksError(f"Cannot write {name}: {error.strerror}. Choose another file.") from None

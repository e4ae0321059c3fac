"""The `allranks` command. Each subcommand imports only what it needs: `record` runs inside the user's job."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from allranks.errors import AllranksError, without_magics
from allranks.frontends.cli.destinations import check_destinations, check_folder, say, text_stream, write_files
from allranks.frontends.flags import add_check_flags, add_timeout_flag, checks_of
from allranks.protocol.checks import Checks
from allranks.verbose import be_verbose

if TYPE_CHECKING:
    from allranks.cluster.session import Job
    from allranks.cluster.start.options import Options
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


def _whole_number(least: int, text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= least:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")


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
    run = command("run", _run, "run a script on fresh local ranks; its own arguments follow --")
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
    runtime = "what connects the ranks (default: mpi if the script imports mpi4py or mpi4jax, and else jax)"
    run.add_argument("--runtime", choices=("jax", "mpi"), help=runtime)
    add_check_flags(run, Checks(timeout=60))
    add_check_flags(record, Checks(guard=False, timeout=300), fixed=("guard", "nans"))
    add_timeout_flag(doctor, 20)
    run.add_argument(
        "--repeat",
        type=functools.partial(_whole_number, 1),
        metavar="N",
        help="hunt for races: run up to N times, with late ranks and other hash seeds, and stop at the first finding",
    )
    run.add_argument(
        "--seed",
        type=functools.partial(_whole_number, 0),
        metavar="S",
        help="the seed of the first of those runs (default: a random one); without --repeat, make just that run",
    )
    for sub in (run, record):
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
        arguments.words, arguments.script_arguments = words, script_arguments
        if arguments.verbose:
            be_verbose()
        return int(arguments.action(arguments))
    except AllranksError as error:
        print(f"allranks: {without_magics(str(error))}", file=sys.stderr)
        return WRONG_CALL
    except KeyboardInterrupt:
        if command == "record":  # the script must end as it would without us
            raise
        return INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    from allranks.cluster.output.screens import Terminal
    from allranks.cluster.scripts import choose_runtime, module_job, script_job
    from allranks.cluster.start.options import Options
    from allranks.frontends.cli.run.once import run_once

    if arguments.module is None:
        job = script_job(str(arguments.script), arguments.script_arguments)
    else:
        job = module_job(arguments.module, arguments.script_arguments)
    job = dataclasses.replace(job, checks=checks_of(arguments))
    check_destinations(arguments)
    if arguments.out:
        check_folder(arguments.out)
    runtime, job = choose_runtime(job, arguments.runtime)
    options = Options(arguments.n, runtime, arguments.devices, for_script=True)
    if arguments.repeat is not None or arguments.seed is not None:
        return _hunt(options, job, arguments)
    outcome = run_once(options, job, Terminal(text_stream(arguments)), arguments.out)
    status = _present(outcome.report, arguments)
    if status == NO_FINDING and outcome.interrupted:
        return INTERRUPTED
    return status


def _hunt(options: Options, job: Job, arguments: argparse.Namespace) -> int:
    from allranks.frontends.cli.run.command_line import with_seed
    from allranks.frontends.cli.run.hunt import Hunt

    hunt = Hunt(options, job, arguments.repeat or 1, arguments.seed)
    hunt.run(text_stream(arguments), arguments.out)
    try:
        status = _present(hunt.outcome.report, arguments) if hunt.outcome else INTERRUPTED
    finally:  # a file that cannot be written must not cost the command
        command = functools.partial(with_seed, arguments.words, arguments.script_arguments)
        say(f"\n{hunt.conclusion(command)}", arguments)
    return INTERRUPTED if hunt.interrupted else status


def _report(arguments: argparse.Namespace) -> int:
    from allranks.report import load_all

    check_destinations(arguments)
    return _present(load_all(arguments.paths), arguments)


def _peek(arguments: argparse.Namespace) -> int:
    from allranks.frontends.cli.peek import peek

    if bool(arguments.pids) == (arguments.job is not None):
        raise AllranksError("peek needs either process ids or --job. See `allranks peek --help`.")
    check_destinations(arguments)
    return _present(peek(arguments.pids, arguments.job), arguments)


def _record(arguments: argparse.Namespace) -> int:
    from allranks.rank.recorded.rank import record

    argv = [*(arguments.module or []), *arguments.script]
    if arguments.module is None and argv[:1] == ["--"]:
        del argv[0]
    if not argv:
        raise AllranksError("record needs a script, or -m and a module. See `allranks record --help`.")
    is_module = arguments.module is not None
    return record(argv, checks_of(arguments), is_module=is_module, out=arguments.out, abort=arguments.abort)


def _demo(arguments: argparse.Namespace) -> int:
    from allranks.frontends.cli.demo import demonstrate

    check_destinations(arguments)
    report = demonstrate(text_stream(arguments))
    write_files(report, arguments)
    print(f"\nThe timeline of the hang is in {arguments.html}", file=text_stream(arguments))
    return NO_FINDING


def _doctor(arguments: argparse.Namespace) -> int:
    from allranks.cluster.session import Session
    from allranks.cluster.start.options import Options
    from allranks.frontends.doctor.examination import examine

    session = Session(Options(arguments.n, devices=arguments.devices))
    try:
        result = examine(session, arguments.timeout)
    finally:
        session.stop()
    print(result.text)
    return NO_FINDING if result.healthy else FINDING


def _present(report: Report, arguments: argparse.Namespace) -> int:
    say(report, arguments)
    write_files(report, arguments)
    return FINDING if report.findings else NO_FINDING

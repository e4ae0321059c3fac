"""Read the command that follows `allranks record` as a shell and Python would: which Python is to run what."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NamedTuple

from allranks.errors import AllranksError
from allranks.rank.record.interpreters import find_command, has_allranks, is_binary, is_interpreter, shebang_of

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
# Switches, and then one of the options that take a value, which may stand in the same word.
_SHORT_OPTIONS = re.compile(r"-([^cmWX-]*)(?:([cmWX])(.*))?", re.S)

# They are written in Python, but only start the ranks.
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "horovodrun")
_ENVIRONMENT_TOOLS = ("uv", "poetry", "pdm", "hatch", "pipenv", "pixi", "conda", "mamba", "micromamba")
_NO_PROGRAM = "record needs a script, or -m and a module. See `allranks record --help`."


class PythonCommand(NamedTuple):
    """A command line of Python's."""

    interpreter: str
    options: list[str]  # the interpreter's own
    argv: list[str]  # the script or module with its arguments, or -c with its code and arguments
    is_module: bool
    words: list[str]  # the whole, as in `sys.orig_argv`


class Command(NamedTuple):
    python: PythonCommand
    variables: dict[str, str]  # which the command sets, as with `env`
    runs_here: bool  # this process's interpreter is the right one, just as it was started


def read_command(words: list[str]) -> Command:
    """Find the Python behind a command.

    Words that could follow `python` are for the one that runs allranks. So is a script that is given by its path, if
    its own Python lacks allranks: `#!/usr/bin/python3` is often there by habit.
    """
    variables, words = _without_assignments(words)
    if not words:
        raise AllranksError(_NO_PROGRAM)
    if os.path.basename(words[0]) in _ENVIRONMENT_TOOLS and words[1:2] == ["run"]:
        raise AllranksError(
            f"`{words[0]} run` only starts Python, so that no rank would be recorded. Have it start allranks, "
            f"as in `{words[0]} run allranks record --out DIR python train.py`, with allranks in that environment."
        )
    own_options = parse_python(sys.orig_argv).options
    if interpreter := _interpreter_words(words[0], variables):
        python = parse_python([*interpreter, *words[1:]])
    else:
        python = parse_python([sys.executable, *own_options, *words])
    is_same_python = shutil.which(python.interpreter) == sys.executable
    runs_here = is_same_python and python.options == own_options and not variables
    if os.path.basename(python.argv[0]) in _LAUNCHERS and not os.path.isdir(python.argv[0]):
        raise AllranksError(
            f"{python.argv[0]} only starts the ranks, so that none would be recorded. Have it start allranks, "
            "as in `torchrun ... -m allranks record --out DIR train.py`."
        )
    return Command(python, variables, runs_here)


def parse_python(words: list[str]) -> PythonCommand:
    """Separate the options of the interpreter in `words[0]` from its program. It refuses unknown ones itself."""
    options: list[str] = []
    rest = words[1:]
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        short = _SHORT_OPTIONS.fullmatch(word)
        if short is None:
            options.append(word)
            if word == "--check-hash-based-pycs":
                options.append(_take_value(word, rest))
            continue
        switches, letter, value = short.groups()
        if "x" in switches:
            raise AllranksError("record cannot skip a script's first line, as python -x does. Make that a comment.")
        if switches:
            options.append(f"-{switches}")
        if not letter:
            continue
        if not value:
            value = _take_value(word, rest)
        if letter == "m":
            return PythonCommand(words[0], options, [value, *rest], True, words)
        if letter == "c":
            return PythonCommand(words[0], options, ["-c", value, *rest], False, words)
        options += [f"-{letter}", value]
    if not rest:
        raise AllranksError(_NO_PROGRAM)
    return PythonCommand(words[0], options, rest, False, words)


def _take_value(option: str, rest: list[str]) -> str:
    if not rest:
        raise AllranksError(f"Python's option {option} needs a value. See `python --help`.")
    return rest.pop(0)


def _without_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Take `env` and words such as NAME=VALUE from the front of a command."""
    variables = {}
    rest = list(words)
    if rest and os.path.basename(rest[0]) == "env" and shutil.which(rest[0]):
        del rest[0]
        if rest and rest[0].startswith("-"):
            raise AllranksError(f"record does not know env's option {rest[0]}. Put env before `allranks record`.")
    while rest and not os.path.exists(rest[0]):
        assignment = _ASSIGNMENT.fullmatch(rest[0])
        if assignment is None:
            break
        variables[assignment[1]] = assignment[2]
        del rest[0]
    return variables, rest


def _interpreter_words(name: str, variables: dict[str, str]) -> list[str]:
    """Return how Python is started for the command `name`. Empty if that is no command, but an argument of Python's."""
    is_file_name = os.path.exists(name)  # and so it could follow `python`
    if name.startswith("-") or (is_file_name and name.endswith(".py") and os.sep not in name):
        return []
    search_path = variables.get("PATH")
    path = find_command(name, search_path)
    if path is None:
        _check_argument(name)
        return []
    if is_interpreter(path):
        return [name]
    shebang = shebang_of(path)
    if shebang and is_interpreter(shutil.which(shebang[0], path=search_path) or shebang[0]):
        if os.sep not in name or has_allranks(shebang, variables):
            return [*shebang, path]
        if not name.endswith(".py"):  # a console script, whose package may be missing here
            print(f"allranks: {shebang[0]} cannot import allranks, so {sys.executable} runs {name}.", file=sys.stderr)
        return []
    if is_file_name:
        _check_argument(name)
        return []
    if not shebang and path.endswith(".py"):
        return [sys.executable, path]
    raise _not_python(name)


def _check_argument(name: str) -> None:
    """Refuse a word that starts no Python, and that Python could not run either."""
    if name.endswith(".py"):  # reading it will say what is wrong
        return
    if not os.path.exists(name):
        raise AllranksError(f"There is no {name}, neither as a file nor on PATH. Check the name, or give its path.")
    has_shell = any(word.endswith("sh") for word in shebang_of(name)[:1])
    if has_shell or name.endswith(".sh") or is_binary(name):
        raise _not_python(name)


def _not_python(name: str) -> AllranksError:
    return AllranksError(
        f"{name} is no Python program, so that no rank would be recorded. Put `allranks record` right before the "
        "command that starts Python: after srun, mpiexec or numactl, or inside the shell script."
    )

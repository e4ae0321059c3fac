"""Find what a program's source says about how its processes belong together."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from allranks.source.conditions import conditions
from allranks.source.structure import Position, last_name, parse, position

_INITIALIZE = ("distributed.initialize", "distribution.initialize")  # JAX's, and Keras's around it
_ABOUT_PROCESSES = (
    "process_count", "make_array_from_process_local_data", "host_local_array_to_global_array", "process_allgather",
    "broadcast_one_to_all", "sync_global_devices",
)  # fmt: skip
_ABOUT_ALL_DEVICES = ("Mesh", "make_mesh", "create_device_mesh", "pmap", "DataParallel", "ModelParallel")
_SURROUNDINGS = ("environ", "getenv", "process_count", "device_count", "is_initialized")
_MOST_CALLERS = 4

# Launchers, and people's own scripts, number a task in variables with such names.
_TASK_VARIABLE = re.compile(r"[A-Z0-9_]*(?:RANK|(?:RANK|PROC|LOCAL|GLOBAL|NODE)ID|_INDEX|(?:WORKER|PROCESS|TASK)_ID)")
_TASK_ATTRIBUTES = ("global_rank", "local_rank")  # as submitit gives them
# Processes that are started alike also get different work from these: a queue, a file that one of them claims, chance.
_WORK_PACKAGES = (
    "mpi4py", "mpi4jax", "optuna", "hyperopt", "nni", "ray", "celery", "redis", "pymongo", "pika", "zmq", "sqlite3",
    "sqlalchemy", "filelock", "fcntl", "secrets", "uuid",
)  # fmt: skip
_WORK_NAMES = ("O_EXCL", "FileExistsError", "rename", "stdin", "getpid", "gethostname", "urandom", "time_ns")
_DRAWS = ("choice", "randint", "randrange", "getrandbits", "uniform")
_OUTPUT = ("print", "debug", "info", "warning")


class SourceLine(NamedTuple):
    file: str
    line: int


class Precondition(NamedTuple):
    """What stands between the program's start and its call of `initialize`."""

    condition: SourceLine | None = None
    is_automatic: bool = False  # the program looks for a cluster by itself, where others have an option for that


class UsersModules:
    """The user's own modules. Each method gives the first place of its kind, whether or not that has run."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._nodes = {file: list(ast.walk(parse(text))) for file, text in sources.items()}

    def initialize(self) -> SourceLine | None:
        """A call of `jax.distributed.initialize`."""
        for file, nodes in self._nodes.items():
            for call in _calls_of_initialize(nodes):
                return SourceLine(file, call.lineno)
        return None

    def precondition(self) -> Precondition:
        """The conditions and `try` statements around that call and around its callers."""
        found_out = {*_SURROUNDINGS, *self._names_for(lambda node: last_name(node) in _SURROUNDINGS)}
        condition, is_automatic = None, False
        place = self.initialize()
        for _ in range(_MOST_CALLERS):
            if place is None:
                break
            at = position(self._sources[place.file], place.line)
            if at.around(ast.Try):
                is_automatic = True
            for test in _tests_before(at):
                if not _rests_on(test, found_out):
                    return Precondition(SourceLine(place.file, test.lineno))
                is_automatic = True
                if condition is None:
                    condition = SourceLine(place.file, test.lineno)
            if not isinstance(at.scope, ast.FunctionDef):
                break
            place = self._call_of((at.scope.name,), other_than=place)
        return Precondition(condition, is_automatic)

    def about_processes(self) -> SourceLine | None:
        """A call that is of use only with several processes. `process_index` mostly just decides who prints."""
        return self._call_of(_ABOUT_PROCESSES)

    def about_all_devices(self) -> SourceLine | None:
        """A call that spreads work over devices."""
        return self._call_of(_ABOUT_ALL_DEVICES)

    def own_task(self) -> SourceLine | None:
        """Where it may get other work than its peers. What it only prints, or needs for joining, does not count."""
        numbers = self._names_for(_reads_task_number)
        condition = self.precondition().condition
        for file, nodes in self._nodes.items():
            left_out = _without_bearing_on_work(nodes)
            for node in nodes:
                if node in left_out or not isinstance(node, ast.expr | ast.stmt) or (file, node.lineno) == condition:
                    continue
                if _reads_task_number(node) or last_name(node) in numbers or _takes_own_work(node):
                    return SourceLine(file, node.lineno)
        return None

    def _call_of(self, names: tuple[str, ...], other_than: SourceLine | None = None) -> SourceLine | None:
        for file, nodes in self._nodes.items():
            for node in nodes:
                if isinstance(node, ast.Call) and last_name(node.func) in names and (file, node.lineno) != other_than:
                    return SourceLine(file, node.lineno)
        return None

    def _names_for(self, is_source: Callable[[ast.AST], bool]) -> set[str]:
        """The variables that are assigned, and the functions that return, an expression with such a node in it."""
        names = set()
        for nodes in self._nodes.values():
            for node in nodes:
                for name, value in _bindings(node):
                    if name and any(map(is_source, ast.walk(value))):
                        names.add(name)
        return names


def calls_initialize(text: str, line: int) -> bool:
    """Whether the statement on this line itself calls `initialize`."""
    nodes = position(text, line).expressions()
    return any(call in nodes for call in _calls_of_initialize(list(ast.walk(parse(text)))))


def always_runs(text: str, line: int) -> bool:
    """Whether a line runs each time that its module or function does, with nothing to catch its errors."""
    at = position(text, line)
    return bool(at.statements) and not any(conditions(at)) and not at.around(ast.Try)


def _calls_of_initialize(nodes: list[ast.AST]) -> Iterator[ast.Call]:
    own_names = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "jax.distributed":
            own_names |= {alias.asname or alias.name for alias in node.names if alias.name == "initialize"}
    for node in nodes:
        if isinstance(node, ast.Call) and _last_names(node.func) in (*_INITIALIZE, *own_names):
            yield node


def _last_names(node: ast.AST) -> str:
    """The `b.c` of `a.b.c`, or else a plain name."""
    if isinstance(node, ast.Attribute):
        return f"{last_name(node.value)}.{node.attr}"
    return last_name(node)


def _mentions(expression: ast.AST, names: set[str]) -> bool:
    return any(last_name(node) in names for node in ast.walk(expression))


def _tests_before(at: Position) -> list[ast.expr]:
    """What decides whether a line runs, but for the guard of a script's main part."""
    return [each.expression for each in conditions(at) if not _mentions(each.expression, {"__name__"})]


def _rests_on(test: ast.expr, names: set[str]) -> bool:
    """Whether these alone can make a test true."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return all(_rests_on(value, names) for value in test.values)
    return _mentions(test, names)


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The names that a statement defines, each with what is assigned to it or returned by it."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from zip(map(last_name, targets), values)
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if node.value:
            yield last_name(target), node.value
        case ast.FunctionDef(body=[*_, ast.Return(value=ast.expr() as value)]):
            yield node.name, value


def _reads_task_number(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return bool(_TASK_VARIABLE.fullmatch(node.value))
    return isinstance(node, ast.Attribute) and node.attr in _TASK_ATTRIBUTES


def _is_task_number(value: ast.expr) -> bool:
    """Whether an expression is a task's number itself, and not something that was chosen or computed with it."""
    match value:
        case ast.Call(func=ast.Name(id="int"), args=[inner]):
            return _is_task_number(inner)
        case ast.Call(args=[name, *_]) | ast.Subscript(slice=name):
            return isinstance(name, ast.Constant) and _reads_task_number(name)
    return _reads_task_number(value)


def _takes_own_work(node: ast.AST) -> bool:
    match node:
        case ast.Import():
            return any(alias.name.partition(".")[0] in _WORK_PACKAGES for alias in node.names)
        case ast.ImportFrom():
            return (node.module or "").partition(".")[0] in _WORK_PACKAGES
        case ast.Call():
            return _is_left_to_chance(node) or _last_names(node.func) == "wandb.agent"
    return last_name(node) in _WORK_NAMES


def _is_left_to_chance(call: ast.Call) -> bool:
    """Whether it makes a number such as a seed from the clock or from entropy."""
    name = last_name(call.func)
    if name == "int":
        return _mentions(call, {"time"})
    if name in ("default_rng", "SeedSequence", "RandomState", "Random", "SystemRandom"):
        return not call.args and not call.keywords
    if name in _DRAWS:
        return ast.unparse(call.func).removesuffix(name) in ("random.", "np.random.", "numpy.random.")
    return False


def _without_bearing_on_work(nodes: list[ast.AST]) -> set[ast.AST]:
    """The nodes that only keep a task's number in a variable, pass it to `initialize`, or print it."""
    parts: list[ast.AST] = [*_calls_of_initialize(nodes)]
    for node in nodes:
        for name, value in _bindings(node):
            if name and _is_task_number(value):
                parts.append(value)
        if isinstance(node, ast.keyword) and node.arg in ("process_id", "local_device_ids"):
            parts.append(node)
        elif isinstance(node, ast.Call) and last_name(node.func) in _OUTPUT:
            parts += _printed_as_they_are(node)
    found = {node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    for part in parts:
        found.update(ast.walk(part))
    return found


def _printed_as_they_are(call: ast.Call) -> list[ast.AST]:
    """What is only shown, unlike the `rank` of `print(train(rates[rank]))`."""
    shown: list[ast.AST] = [*call.args]
    for argument in call.args:
        if isinstance(argument, ast.JoinedStr):
            shown += [part.value for part in argument.values if isinstance(part, ast.FormattedValue)]
    return list(filter(_is_plain, shown))


def _is_plain(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) in _WORK_NAMES
    return isinstance(node, ast.Name | ast.Attribute)

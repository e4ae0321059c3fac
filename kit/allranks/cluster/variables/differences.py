"""Fetch the copies of an array whose digests differ, to say where they differ and by how much."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from allranks.arrays import gaps
from allranks.arrays.rounding import is_rounding
from allranks.cluster.links.ranks import Ranks
from allranks.diagnosis.causes import inputs
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.pairing.replicas import unequal_replicas
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, GetRefusedInput, GetShard
from allranks.source.progress import root_name
from allranks.source.structure import parse
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.values import Found, Values
from allranks.verbose import logger

_MOST_FETCHED = 20
_SECONDS = 60


def describe_refused_input(ranks: Ranks, evidence: Evidence) -> Values | None:
    """Describe the input for which the guard refused a launch, unless its digests hold the elements already."""
    fault = next(inputs.in_step(evidence), None)
    if fault is None or fault.comparison.first.is_shown:
        return None
    comparison = fault.comparison
    request = GetRefusedInput(comparison.launch.position, comparison.first.index, comparison.first.shard)
    copies = _fetch(ranks, request, comparison.sides)
    if not copies:
        return None
    values = gaps.describe(evidence.cell.number, comparison.name, comparison.sides, copies)
    return replace(values, found=Found.AT_LAUNCH)


def describe_replicas(ranks: Ranks, cell: Cell, sources: Mapping[str, str]) -> list[Values]:
    """Describe the replicated arrays that a cell left unequal. `sources` has all cells so far, by name."""
    # Those that may be meant to differ must not crowd out a finding.
    differences = sorted(unequal_replicas(cell), key=lambda difference: difference.is_own)
    described = []
    for difference in differences[:_MOST_FETCHED]:
        path, digest = difference.path, difference.first
        copies = _fetch(ranks, GetShard(path, digest.shard), difference.sides)
        if not copies:
            continue
        rounding = all(is_rounding(copies[0], other, digest.shape) for other in copies[1:])
        found = Found.AT_END
        if difference.is_own and not rounding:
            found = Found.OWN
        values = gaps.describe(cell.number, path, difference.sides, copies)
        frame = _last_assignment(variable_of(path), sources)
        described.append(replace(values, path=path, rounding=rounding, frame=frame, found=found))
    return described


def variable_of(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _fetch(ranks: Ranks, request: EngineRequest[np.ndarray | None], sides: list[list[int]]) -> list[np.ndarray]:
    """Get the version of each of the first sides from one of its ranks. Returns nothing unless all can answer."""
    leaders = [side[0] for side in sides[: gaps.MOST_SAMPLED]]
    if not set(leaders) <= set(ranks.free):
        return []
    try:
        answers = ranks.call(request, leaders, seconds=_SECONDS)
    except AllranksError as error:
        logger.debug("could not fetch the array that differs: %s", error)
        return []
    copies = []
    for rank in leaders:
        copy = answers[rank]
        if copy is None:
            return []
        copies.append(copy)
    return copies


def _last_assignment(variable: str, sources: Mapping[str, str]) -> Frame | None:
    for name, source in reversed(list(sources.items())):
        line = max(_assignments(parse(source), variable, is_global=True), default=0)
        if line:
            return Frame(name, line, "<module>", source.split("\n")[line - 1].rstrip())
    return None


def _assignments(node: ast.AST, variable: str, *, is_global: bool) -> Iterator[int]:
    """Yield the lines that store into the global `variable`, or into a part of it."""
    if isinstance(node, ast.comprehension):
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        is_global = _declares_global(node, variable)
    if is_global and isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
        is_stored = isinstance(node.ctx, ast.Store)
        if is_stored and root_name(node) == variable:
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _assignments(child, variable, is_global=is_global)


def _declares_global(scope: ast.AST, variable: str) -> bool:
    return any(isinstance(node, ast.Global) and variable in node.names for node in ast.walk(scope))

"""At the end of a cell, compare the ranks' copies of replicated arrays."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from allranks.arrays import gaps
from allranks.arrays.rounding import is_rounding
from allranks.cluster.links.ranks import Ranks
from allranks.english import listed
from allranks.protocol.engine import GetShard, ReplicaChanges, ShardKey
from allranks.ranges import alike
from allranks.source.progress import root_name
from allranks.source.structure import parse
from allranks.trace.entries import Found, Frame, Problem, Values

_MOST_FETCHED = 20


class ReplicaCheck:
    """Keeps every rank's latest digests, and fetches the arrays themselves only where those differ."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._digests: dict[str, dict[int, dict[ShardKey, str]]] = defaultdict(dict)  # by path, rank and shard
        self._own: set[str] = set()  # the paths that the last cell may have meant to differ
        self._cells: list[tuple[str, str]] = []

    def update(self, name: str, source: str, changes: Mapping[int, ReplicaChanges]) -> list[str]:
        """Take in what each rank says after a cell. Returns the paths that the cell changed."""
        self._cells.append((name, source))
        self._own = {path for each in changes.values() for path in each.own}
        for rank, own in changes.items():
            for path, shards in own.digests.items():
                self._digests[path][rank] = shards
                if not any(self._digests[path].values()):
                    del self._digests[path]
        return list(dict.fromkeys(path for own in changes.values() for path in own.changed))

    def differences(self, cell: int, paths: list[str]) -> list[Values]:
        found: list[Values] = []
        for path in sorted(paths, key=lambda path: path in self._own):  # those must not crowd out a finding
            by_shard: dict[ShardKey, dict[int, str]] = defaultdict(dict)
            for rank, shards in self._digests.get(path, {}).items():
                for shard, digest in shards.items():
                    by_shard[shard][rank] = digest
            differing = [shard for shard, digests in by_shard.items() if len(set(digests.values())) > 1]
            if differing:
                found.append(self._explain(cell, path, differing[0], alike(by_shard[differing[0]])))
            if len(found) == _MOST_FETCHED:
                break
        return found

    def _explain(self, cell: int, path: str, shard: ShardKey, groups: list[list[int]]) -> Values:
        leaders = [group[0] for group in groups[: gaps.MOST_SAMPLED]]
        copies = list(self._ranks.call(GetShard(path, shard.index), leaders).values())
        rounding = all(is_rounding(copies[0], other, shard.shape) for other in copies[1:])
        frame = self._last_assignment(variable_of(path))
        found = Found.OWN if path in self._own and not rounding else Found.AT_END
        return replace(gaps.describe(cell, path, groups, copies), rounding=rounding, frame=frame, found=found)

    def _last_assignment(self, variable: str) -> Frame | None:
        for name, source in reversed(self._cells):
            lines = list(_assignments(parse(source), variable, top_level=True))
            if lines:
                return Frame(name, max(lines), "<module>", source.split("\n")[max(lines) - 1].rstrip())
        return None


def variable_of(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def unchecked(cell: int, changes: Collection[ReplicaChanges]) -> Iterator[Problem]:
    """Notes on what the check of this cell had to leave out."""
    skipped = max((own.skipped for own in changes), default=0)
    if skipped:
        text = f"{skipped} large replicated arrays were not compared between ranks. `%ranks compare` does that."
        yield Problem(text, cell)
    names = sorted({name for own in changes for name in own.cut_short})
    if names:
        yield Problem(
            f"There are too many parts in {listed(names)} to search them all, so some replicated arrays there may not "
            "have been compared between ranks. `%ranks compare` does that for a part that you name.",
            cell,
        )


def _assignments(node: ast.AST, variable: str, *, top_level: bool) -> Iterator[int]:
    """Lines that store into the global `variable`, or into a part of it."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        top_level = any(isinstance(inner, ast.Global) and variable in inner.names for inner in ast.walk(node))
    if isinstance(node, ast.comprehension):
        return
    if top_level and isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
        is_stored = isinstance(node.ctx, ast.Store)
        if is_stored and root_name(node) == variable:
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _assignments(child, variable, top_level=top_level)

"""Look at the ranks' variables side by side, and move values between them and the notebook."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from allranks.cluster.control.ranks import Ranks
from allranks.cluster.variables.replicas import largest_difference
from allranks.errors import AllranksError
from allranks.trace.ranges import alike, label, spell

_STATISTICS = ("min", "max", "mean", "NaN", "Inf")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    marked: range  # the rows in which ranks differ, which come first
    caption: str = ""


def shapes(ranks: Ranks, expression: str) -> Table:
    answers, caption = _ask(ranks, "shapes", expression)
    columns = ["global shape", "local shape", "dtype", "sharding"]
    blocks = []
    for path, by_rank in _by_path(answers):
        described = {
            rank: tuple(leaf[c] for c in columns) if leaf else ("not defined", "", "", "")
            for rank, leaf in by_rank.items()
        }
        rows = [[path, spell(group), *described[group[0]]] for group in alike(described)]
        blocks.append((len(rows) > 1, rows))
    return _table(["leaf", "ranks", *columns], blocks, caption)


def compare(ranks: Ranks, expression: str, rtol: float, atol: float) -> Table:
    answers, caption = _ask(ranks, "summaries", expression)
    blocks = []
    for path, by_rank in _by_path(answers):
        groups = alike(by_rank, lambda leaf: leaf and (leaf["digest"], leaf["shown"], str(leaf.get("part"))))
        # Different shards of one array are meant to differ.
        parts = alike(by_rank, lambda leaf: str(leaf and leaf.get("part")))
        rows, differs = [], not all(by_rank.values())
        for part in parts:
            versions = sorted((group for group in groups if group[0] in part), key=len, reverse=True)
            merged = _merge_close(ranks, expression, path, versions, by_rank, rtol, atol)
            differs |= len(merged) > 1
            rows += [[path, spell(group), *_cells(by_rank[group[0]]), gap] for group, gap in merged]
        blocks.append((differs, rows))
    return _table(["leaf", "ranks", "value", *_STATISTICS, "largest difference"], blocks, caption)


def _merge_close(
    ranks: Ranks,
    expression: str,
    path: str,
    groups: list[list[int]],
    leaves: Mapping[int, Any],
    rtol: float,
    atol: float,
) -> list[tuple[list[int], str]]:
    """Each group with its largest difference from the first; those within tolerance are joined."""
    if len(groups) == 1 or not all(leaves[group[0]] and leaves[group[0]]["numeric"] for group in groups):
        return [(group, "") for group in groups]
    merged: list[tuple[list[int], np.ndarray, float]] = []
    for group in groups:
        data = ranks.call("values", group[:1], expression=expression, path=path)[group[0]]
        gap = (
            0.0
            if not merged
            else largest_difference(merged[0][1], data)
            if data.shape == merged[0][1].shape
            else np.nan
        )
        for index, (members, other, widest) in enumerate(merged):
            if (rtol or atol) and data.shape == other.shape and np.allclose(data, other, rtol, atol, equal_nan=True):
                merged[index] = members + group, other, max(widest, gap)
                break
        else:
            merged.append((group, data, gap))
    return [(members, "other shape" if gap != gap else f"{gap:.3g}" if gap else "") for members, _, gap in merged]


def _cells(leaf: Any) -> list[str]:
    if not leaf or not leaf["numeric"]:
        return [leaf["shown"] if leaf else "not defined", *[""] * len(_STATISTICS)]
    return [leaf["shown"], *(f"{leaf[name]:.6g}" for name in _STATISTICS)]


def pull(ranks: Ranks, expression: str) -> Any:
    """Global arrays are assembled. Any other value comes once if all ranks agree, and else as a dict by rank."""
    answers, _ = _ask(ranks, "parts", expression)
    return _assemble({rank: answer for rank, answer in answers.items() if answer}, expression)


def _assemble(parts: dict[int, tuple[str, Any]], path: str) -> Any:
    kind, first = next(iter(parts.values()))
    contents = {rank: content for rank, (_, content) in parts.items()}
    outlines = {
        (k, tuple(c) if k == "dict" else c[0] if k == "global" else None if k == "local" else len(c))
        for k, c in parts.values()
    }
    if len(outlines) > 1:
        return {rank: _assemble({rank: part}, path) for rank, part in parts.items()}
    if kind == "local":
        return first if len(alike(contents, _content)) == 1 else contents
    if kind == "global":
        return _whole(first[0], {rank: shards for rank, (_, shards) in contents.items()}, path)
    keys = first if kind == "dict" else range(len(first))
    items = {key: _assemble({rank: c[key] for rank, c in contents.items()}, f"{path}[{key!r}]") for key in keys}
    return items if kind == "dict" else list(items.values()) if kind == "list" else tuple(items.values())


def _content(value: Any) -> Any:
    return (value.shape, value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def _whole(shape: tuple[int, ...], shards: dict[int, dict[Any, np.ndarray]], path: str) -> Any:
    known: dict[Any, np.ndarray] = {}
    for index, data in (item for own in shards.values() for item in own.items()):
        if largest_difference(known.setdefault(index, data), data):
            raise AllranksError(
                f"The ranks hold different copies of {path}, so there is no one array to give. "
                f"See `%ranks compare {path}`, or pull {path}.addressable_data(0) to get each rank's."
            )
    if not known or sum(data.size for data in known.values()) < np.prod(shape):
        raise AllranksError(
            f"Part of {path} is on ranks that cannot answer. Pull {path}.addressable_data(0) to get the other shards."
        )
    whole = np.empty(shape, next(iter(known.values())).dtype)
    for index, data in known.items():
        whole[tuple(slice(*bounds) for bounds in index)] = data
    return whole


def push(ranks: Ranks, name: str, value: Any) -> str:
    free = _free(ranks)
    try:
        ranks.call("assign", free, name=name, value=value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise AllranksError(f"{name} cannot be sent: {error}. Create it in an %%allranks cell instead.") from None
    return f"sent {name} to {label(free)}"


def _free(ranks: Ranks) -> list[int]:
    if not (free := ranks.free):
        raise AllranksError("All ranks are busy, stuck or dead. See `%ranks status`, and try `%ranks recover`.")
    return free


def _ask(ranks: Ranks, method: str, expression: str) -> tuple[dict[int, Any], str]:
    """Each free rank's answer, None where the expression fails there, and a word on whoever is left out."""
    futures = {rank: ranks.submit(rank, method, expression=expression) for rank in _free(ranks)}
    answers: dict[int, Any] = dict.fromkeys(futures)
    errors = {}
    for rank, future in futures.items():
        try:
            answers |= ranks.gather({rank: future})
        except AllranksError as error:
            errors[rank] = str(error)
    remarks = [f"On {label(group)}: {errors[group[0]]}" for group in alike(errors)]
    if len(errors) == len(futures):
        raise AllranksError("\n".join(remarks))
    if others := set(ranks.everyone) - futures.keys():
        remarks.append(f"Left out as busy, stuck or dead: {label(others)}.")
    return answers, "\n".join(remarks)


def _by_path(answers: dict[int, Any]) -> Iterator[tuple[str, dict[int, Any]]]:
    for path in dict.fromkeys(path for leaves in answers.values() for path in leaves or ()):
        yield path, {rank: (leaves or {}).get(path) for rank, leaves in answers.items()}


def _table(header: list[str], blocks: list[tuple[bool, list[list[str]]]], caption: str) -> Table:
    rows = [row for _, rows in sorted(blocks, key=lambda block: not block[0]) for row in rows]
    marked = range(sum(len(rows) for differs, rows in blocks if differs))
    return Table(header, rows, marked, caption or ("" if rows else "There are no arrays here."))

"""Describe a whole stack for the trace. This is done once for each, so it need not be fast."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import re
import tokenize
from collections.abc import Sequence
from types import CodeType, FrameType

from allranks.rank.probes import frames
from allranks.rank.probes.recorder import Recorder
from allranks.source.outline import outline
from allranks.source.silence import silenced
from allranks.trace.entries.base import Frame
from allranks.trace.stacks import Frames, outline_name, telling_frames
from allranks.trace.tables import Source
from allranks.verbose import tolerate

MOST_STACKS = 4096  # written whole by one rank
_LONGEST_FUNCTION = 1000  # lines
_INSTALLATION = re.compile(r".*/(site|dist)-packages/")
_DOTTED_NAME = re.compile(r"[\w.]{1,60}")


class WholeStacks:
    """Turns live frames into those of `Site.whole`, and stores an outline of each library function among them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._written: set[int] = set()  # hashes of stacks
        self._outlined: set[str] = set()

    def describe(self, stack: Sequence[FrameType]) -> Frames:
        """The frames of a stack, innermost first. Empty for a new one, once the trace has its fill of stacks."""
        described, codes = [], {}
        for live, frame in zip(stack, frames.describe(frames.places_of((each, each.f_lineno) for each in stack))):
            function = live.f_code.co_qualname
            if frame.user:
                described.append(Frame(frame.file, frame.line, function, frame.code))
            else:
                described.append(Frame(_INSTALLATION.sub("", frame.file), frame.line, function, user=False))
                codes[described[-1]] = live.f_code
        whole = telling_frames(described)
        if len(self._written) >= MOST_STACKS and hash(whole) not in self._written:
            return ()
        self._written.add(hash(whole))
        for frame in whole:
            if not frame.user:
                self._store_outline(outline_name(frame), codes[frame])
        return whole

    def _store_outline(self, name: str, code: CodeType) -> None:
        """With this, a verdict is the same whether a package is installed or is the user's own."""
        if name in self._outlined:
            return
        self._outlined.add(name)
        with tolerate("outline a library's function", SyntaxError, tokenize.TokenError):  # it was edited since
            lines = _lines_of(code)
            if 0 < len(lines) <= _LONGEST_FUNCTION:
                self._recorder.tables.add(Source(name, outline(lines, code.co_firstlineno)))


def _lines_of(code: CodeType) -> Sequence[str]:
    lines = linecache.getlines(code.co_filename)
    if code.co_name == "<module>":
        return lines
    if code.co_name.startswith("<"):  # a lambda or a comprehension, which has no statements
        return []
    return inspect.getblock(lines[code.co_firstlineno - 1 :])


def callee_of(frame: FrameType) -> str:
    """What a frame is calling, as its source spells it, such as `model.fit`. Empty unless that is a name."""
    position = next(itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    first, last, start, stop = position
    if first is None or last is None or start is None:
        return ""
    lines = [line.encode() for line in linecache.getlines(frames.file_of(frame))[first - 1 : last]]
    if not lines:
        return ""
    lines[-1] = lines[-1][:stop]
    try:
        with silenced():
            call = ast.parse(b"".join(lines)[start:], mode="eval").body
    except (SyntaxError, ValueError):  # it is a statement, such as `with`
        return ""
    if isinstance(call, ast.Call) and _DOTTED_NAME.fullmatch(name := ast.unparse(call.func)):
        return name
    return ""

"""Tab and Shift-Tab: a rank answers for code that will run on the ranks, and the grammar for the magics' own words."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher
from IPython.utils.tokenutil import token_at_cursor

from allranks import ranges
from allranks.cluster.variables import asking
from allranks.errors import AllranksError
from allranks.frontends.magics import grammar
from allranks.frontends.magics.commands import COMMANDS
from allranks.frontends.magics.notebook import NotebookState
from allranks.frontends.magics.reports import report_names

_HEADER = re.compile(r"\s*(?:%%\w+.*\n)*?%%allranks\b(?P<flags>.*)\n")
_EXPRESSION = re.compile(r"\s*(?:[\w, ]+=\s*)?%ranks\s+(?:shapes|compare|pull|sync(?:\s+\S+)*)\s+(?P<code>.*)")
_TIMING = re.compile(r"\A\s*(?:%%time(?:it)?\b.*\n|%time(?:it)? )")
_MAGIC = re.compile(r"\s*(?:[\w, ]+=\s*)?(?P<magic>%ranks|%%allranks)\s(?P<words>.*)")


def install(shell: Any, notebook: NotebookState) -> None:
    """Hook IPython's completer, and the kernel's inspection."""
    assistant = _Assistant(notebook)

    def matcher(context: CompletionContext) -> dict[str, object]:
        return assistant.complete(context)

    shell.Completer.custom_matchers.append(context_matcher(identifier="allranks", priority=100)(matcher))
    if kernel := getattr(shell, "kernel", None):  # IPython's own hook is given the name, but not the cell around it
        inspect_here = kernel.do_inspect

        def do_inspect(code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any) -> object:
            if data := assistant.describe(code, cursor_pos, detail_level):
                return {"status": "ok", "found": True, "data": data, "metadata": {}}
            return inspect_here(code, cursor_pos, detail_level, *args, **kwargs)

        kernel.do_inspect = do_inspect


class _Assistant:
    def __init__(self, notebook: NotebookState) -> None:
        self._notebook = notebook

    def complete(self, context: CompletionContext) -> dict[str, object]:
        """Answer a Tab, in the form of IPython's matchers."""
        line = context.text_until_cursor
        if matches := self._complete_a_magic(line):
            return matches
        session = self._notebook.session
        lines_above = context.full_text.split("\n")[: context.cursor_line]
        code, among = self._code_for_the_ranks("\n".join([*lines_above, line]))
        if not (session and among):
            return {"completions": []}
        found = asking.completions(session.ranks, among, code)
        if not found:  # only a matcher that has a match can suppress the others, so offer what is there already
            return _matches(context.token, [SimpleCompletion(context.token)])
        start = min(each.start for each in found)
        completions = [SimpleCompletion(code[start : each.start] + each.text, type=each.type) for each in found]
        return _matches(code[start:], completions)

    def describe(self, cell: str, cursor: int, detail: int) -> dict[str, str] | None:
        """Answer a Shift-Tab with a rank's help, by MIME type. Returns None for code that runs in the notebook."""
        _, among = self._code_for_the_ranks(cell[:cursor])
        session = self._notebook.session
        if not (session and among):
            return None
        return asking.description(session.ranks, among, token_at_cursor(cell, cursor), detail)

    def _complete_a_magic(self, line: str) -> dict[str, object] | None:
        """Complete a command, a flag or a flag's value. Returns None if the line ends in none of these."""
        magic = _MAGIC.fullmatch(line)
        if not magic:
            return None
        *words, fragment = re.split(r"\s+", magic["words"].lstrip())
        if _EXPRESSION.fullmatch(line) and not fragment.startswith("-"):
            return None
        completions = []
        for word in self._next_words(magic["magic"], words):
            if word.startswith(fragment):
                completions.append(SimpleCompletion(word, type="keyword"))
        if not completions:
            return None
        return _matches(fragment, completions)

    def _next_words(self, magic: str, words: list[str]) -> list[str]:
        if magic == "%%allranks":
            return grammar.CELL.next_words(words)
        if not words:
            return list(COMMANDS)
        if words[0] == "push":
            return list(self._notebook.shell.run_line_magic("who_ls", ""))
        if words[0] == "diff":
            return report_names(self._notebook.shell.user_ns)
        if words[0] in COMMANDS:
            return COMMANDS[words[0]].parser.next_words(words)
        return []

    def _code_for_the_ranks(self, text: str) -> tuple[str, set[int]]:
        """Return the end of a cell's text that the ranks would run, and those that can say something about it."""
        session = self._notebook.session
        if not session:
            return text, set()
        among = set(session.ranks.everyone)
        if header := _HEADER.match(text):
            with contextlib.suppress(AllranksError, ValueError):  # the flags are the cell's business, when it runs
                if chosen := grammar.CELL.read(header["flags"]).ranks:
                    among &= ranges.parse(chosen)
            return text[header.end() :], among
        if expression := _EXPRESSION.fullmatch(text.rpartition("\n")[2]):
            return expression["code"], among
        code = _TIMING.sub("", text)
        if self._notebook.auto_mode.would_send(code):
            return code, among
        return code, set()


def _matches(fragment: str, completions: list[SimpleCompletion]) -> dict[str, object]:
    """Build a matcher's answer. It suppresses the other matchers, since the notebook's own names would mislead."""
    return {"completions": completions, "matched_fragment": fragment, "suppress": True, "ordered": True}

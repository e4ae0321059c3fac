"""One prompt for all ranks that are paused in their debuggers."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Callable, Iterable

from allranks import ranges
from allranks.cluster.output.screens import Screen
from allranks.cluster.supervisor.debuggers import Debuggers
from allranks.cluster.supervisor.sigint import on_sigint
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.entries.base import at_line
from allranks.views.text import printable

_TICK_SECONDS = 0.01
_RANKS = re.compile(r"ranks(?:\s+(all|[\d\s,-]+))?")
_QUIT = ("q", "quit", "exit")


class Quit(Exception):
    """The user wants the cell to end here."""


class Prompt:
    """Reads commands, sends them to the chosen ranks, and shows their replies.

    `flush` puts the ranks' output so far on the screen for good. With `commands`, nobody is asked.
    """

    def __init__(
        self, debuggers: Debuggers, screen: Screen, flush: Callable[[], None], commands: Iterable[str] | None = None
    ) -> None:
        self._debuggers, self._screen, self._flush = debuggers, screen, flush
        self._commands = None if commands is None else list(commands)
        self._chosen: frozenset[int] | None = None  # None for all that are paused
        self._said_of_others = ""

    def run(self, must_end: Callable[[], bool]) -> None:
        """Serve the prompt until all ranks have left their debuggers, or it `must_end`.

        Raises `Quit`, KeyboardInterrupt, or EOFError if there is no input.
        """
        while self._await_ranks(must_end):
            self._flush()
            self._screen.say(self._debuggers.take_replies() + self._news_of_others())
            line = self._read()
            self._flush()
            # The user may have taken long, and more ranks may have paused meanwhile.
            if self._await_ranks(must_end):
                self._screen.say(self._debuggers.take_replies())
                self._obey(line)
        self._screen.say(self._debuggers.take_replies())

    def _await_ranks(self, must_end: Callable[[], bool]) -> bool:
        """Wait until the ranks have come to rest. Returns whether some are paused."""
        while self._debuggers.are_active and not must_end():
            if self._debuggers.are_settled() and self._debuggers.paused:
                return True
            self._screen.update("")
            time.sleep(_TICK_SECONDS)
        return False

    @property
    def _targets(self) -> set[int]:
        paused = self._debuggers.paused
        if self._chosen:
            if targets := paused & self._chosen:
                return targets
            self._chosen = None  # they have gone on
        return set(paused)

    def _read(self) -> str:
        prompt = f"(Pdb {label(self._targets)}) "
        if self._commands is None:
            with on_sigint(signal.default_int_handler):
                return self._screen.ask(prompt)
        if not self._commands:
            raise Quit
        self._screen.say(f"{prompt}{printable(self._commands[0])}\n")
        return self._commands.pop(0)

    def _obey(self, line: str) -> None:
        if line.strip() in _QUIT:
            raise Quit
        if choice := _RANKS.fullmatch(line.strip()):
            self._choose(choice[1])
        else:
            self._debuggers.send(self._targets, line)

    def _choose(self, choice: str | None) -> None:
        paused = self._debuggers.paused
        if choice is None:
            self._screen.say(f"{subject(paused, 'is', 'are')} paused, and commands go to {label(self._targets)}.\n")
            return
        if choice == "all":
            self._chosen = None
            return
        try:
            chosen = ranges.parse(choice)
        except ValueError as error:
            self._screen.say(f"*** {error}.\n")
            return
        if chosen - paused:
            self._screen.say(f"*** {subject(chosen - paused, 'is', 'are')} not paused. Choose from {label(paused)}.\n")
        else:
            self._chosen = chosen

    def _news_of_others(self) -> str:
        """Where the ranks that are not paused wait, unless that has been said."""
        waits = self._debuggers.waits()
        places = {rank: _place(wait) for rank, wait in waits.items()}
        text = ""
        for ranks in alike(places):
            text += f"{subject(ranks, 'waits', 'wait')} {places[ranks[0]]}\n"
        if running := self._debuggers.stepping - waits.keys():
            text += f"{subject(running, 'is', 'are')} still running the last step\n"
        if text == self._said_of_others:
            return ""
        self._said_of_others = text
        return printable(text)


def _place(wait: Wait) -> str:
    awaited = wait.missing
    if len(awaited) > 1:  # a receive from any rank lists its own too
        awaited -= {wait.rank}
    return f"for {label(awaited)} in {wait.call.describe()}{at_line(wait.call.frame)}"

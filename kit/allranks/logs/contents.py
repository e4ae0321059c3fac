"""What has been found in a job's log files so far. The formats fill it, and the reader turns it into a cell."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.logs.calls import Calls
from allranks.trace.xla_messages import Messages

_MAX_WRITERS = 256
_MAX_MESSAGES_PER_WRITER = 64


class Writer(NamedTuple):
    """The process that wrote a line, as far as the log tells."""

    file: int
    rank: int | None  # None unless the launcher labels the lines


@dataclass
class LogContents:
    """The MPI calls and the runtime's messages of one job. Files are known by their index."""

    calls: Calls = field(default_factory=Calls)
    messages: dict[Writer, Messages] = field(default_factory=dict)
    useful_files: set[int] = field(default_factory=set)  # those in which a format found something

    def add_message(self, writer: Writer, line: str) -> None:
        if writer not in self.messages:
            if len(self.messages) >= _MAX_WRITERS:
                return
            self.messages[writer] = Messages()
        messages = self.messages[writer]
        messages.add(line)
        del messages.standing[:-_MAX_MESSAGES_PER_WRITER]
        self.useful_files.add(writer.file)

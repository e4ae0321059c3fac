"""XLA's warnings and GPU errors in a log, and which rank wrote each."""

from __future__ import annotations

import re
from collections import defaultdict

from allranks.logs.formats.calls import MAX_RANKS
from allranks.trace.xla_messages import KEYWORDS, Messages, is_runtime_message

KEPT = 64  # standing messages of one writer
MAX_WRITERS = 256
MAX_LENGTH = 4000

# srun -l, MPICH's -prepend-rank, and Open MPI's --tag-output.
_LABEL = re.compile(r" ?([0-9]{1,9}): |\[([0-9]{1,9})\] |\[[^\[\],]*,([0-9]{1,9})\](?:\[[^\]]*\])? ?<std\w+>: ?")
# Threads write into each other's lines, and into progress bars.
_LOG_LINE = re.compile(r"(?=[IWEF][0-9]{4} [0-9]{2}:[0-9]{2}:|[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]{8,18}: [IWEF] )")


class Warnings:
    def __init__(self) -> None:
        self.writers: dict[tuple[int, int | None], Messages] = defaultdict(Messages)  # by file and launcher's label

    def read(self, text: str, file: int) -> None:
        words = [word for word in KEYWORDS if word in text]
        for line in text.split("\n") if words else ():
            if not any(word in line for word in words):
                continue
            label = _LABEL.match(line)
            rank = int(label[label.lastindex or 0]) if label else MAX_RANKS
            writer = file, rank if rank < MAX_RANKS else None
            for part in _LOG_LINE.split(line[label.end() if label else 0 :]):
                if is_runtime_message(part := part[-MAX_LENGTH:].strip()):
                    self._add(writer, part)

    def _add(self, writer: tuple[int, int | None], line: str) -> None:
        if writer in self.writers or len(self.writers) < MAX_WRITERS:
            messages = self.writers[writer]
            messages.add(line)
            del messages.standing[:-KEPT]

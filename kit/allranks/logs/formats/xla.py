"""XLA's warnings and the errors of GPU libraries, with the rank that wrote each if the launcher says so."""

from __future__ import annotations

import re

from allranks.logs.calls import MAX_RANKS
from allranks.logs.contents import LogContents, Writer
from allranks.trace.xla_messages import KEYWORDS, is_runtime_message

LOOKS_FOR = "XLA's rendezvous warnings (`... and may be stuck`) and for GPU runtime errors"

_MAX_LENGTH = 4000

# The labels of srun -l, MPICH's -prepend-rank, and Open MPI's --tag-output.
_LABEL = re.compile(r" ?([0-9]{1,9}): |\[([0-9]{1,9})\] |\[[^\[\],]*,([0-9]{1,9})\](?:\[[^\]]*\])? ?<std\w+>: ?")
# A message may start anywhere, since threads write into each other's lines and into progress bars.
_MESSAGE_START = re.compile(r"(?=[IWEF][0-9]{4} [0-9]{2}:[0-9]{2}:|[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]{8,18}: [IWEF] )")


def read(text: str, file: int, contents: LogContents) -> None:
    keywords = [word for word in KEYWORDS if word in text]
    if not keywords:
        return
    for line in text.split("\n"):
        if not any(word in line for word in keywords):
            continue
        rank, rest = _split_label(line)
        for part in _MESSAGE_START.split(rest):
            message = part[-_MAX_LENGTH:].strip()
            if is_runtime_message(message):
                contents.add_message(Writer(file, rank), message)


def _split_label(line: str) -> tuple[int | None, str]:
    """Return the rank in the launcher's label, if there is one, and the rest of the line."""
    label = _LABEL.match(line)
    if not label:
        return None, line
    rank = int(label[1] or label[2] or label[3])
    rest = line[label.end() :]
    if rank >= MAX_RANKS:
        return None, rest
    return rank, rest

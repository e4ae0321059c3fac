"""Find the program's own lines, such as `step 412`, which tell whether a job went on after an error.

Healthy jobs print tracebacks and warnings too: those of a download that is tried again, or of an earlier attempt.
"""

from __future__ import annotations

import re

from allranks.readers.logs.lines import SAMPLE, Piece
from allranks.trace.logged import FINISHED, LoggedLine, LoggedSteps

_STEP = re.compile(
    r"\b(?:step|epoch|iter|iteration|update|batch)[ =:#\['\"]{1,4}([0-9]+)\b"
    r"|\| ?([0-9]+)/[0-9]+ \["  # tqdm
    r"|^([0-9]+)/[0-9]+ [\[━]"  # Keras
    r"|\bloss[ =:'\"]{1,4}(-?[0-9.]+)"
    r"|^(?:(?:training|run|all) )?(?:is )?(?:finished|done|completed?)\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"tep|TEP|poch|POCH|[Ii]ter|pdate|atch|[0-9] [\[━]|inished|[Dd]one|omplete|oss")
# Lines that speak of a step without being one. Weights & Biases sums up a run that has crashed, too.
_NO_STEP = re.compile(r"^wandb:|srun:|slurmstepd|File \"|error|exception|fail|raise|range\(|thunk\[", re.IGNORECASE)


def step_of(line: LoggedLine) -> str:
    """Return what tells this line's step from others, or nothing if it reports none."""
    step = _STEP.search(line.text)
    if not step or _NO_STEP.search(line.text):
        return ""
    if step.lastindex is None:
        return FINISHED
    return step[step.lastindex]


def read_steps(piece: Piece, steps: LoggedSteps, *, whole: bool) -> None:
    """Add a piece's steps. In the middle of a long log, its last lines are enough to show that the job went on."""
    start = 0 if whole else max(0, len(piece.text) - SAMPLE)
    for line in piece.lines_at(word.start() for word in _WORD.finditer(piece.text, start)):
        if step := step_of(line):
            steps.add(line, step)

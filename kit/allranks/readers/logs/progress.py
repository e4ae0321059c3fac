"""Tell whether a job went on after an error, by the program's own lines, such as `step 412`.

Healthy jobs print tracebacks and warnings too: those of a download that is tried again, or of an earlier attempt.
"""

from __future__ import annotations

import re
from collections import defaultdict

from allranks.readers.logs.lines import Line, Piece

_MAX_KEPT = 8  # per writer
_LONG_LOG = 200  # lines
_SAMPLE = 2048  # characters at the end of a piece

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
_NO_STEP = re.compile(r"^wandb:|srun:|slurmstepd|File \"|error|exception|fail|raise|range\(", re.IGNORECASE)
_FINISHED = "finished"


def step_of(line: Line) -> str:
    """Return what tells this line's step from others, or nothing if it reports none."""
    step = _STEP.search(line.text)
    if not step or _NO_STEP.search(line.text):
        return ""
    return step[step.lastindex] if step.lastindex else _FINISHED


class Progress:
    """The latest steps of each writer, and of each file as a whole."""

    def __init__(self) -> None:
        # By file and label, or None for all labels. For each step, the number of the last line that reports it.
        self._steps: dict[tuple[int, str | None], dict[str, int]] = defaultdict(dict)
        self._first_lines: dict[int, int] = {}  # by file
        self.ranks: set[int] = set()

    def read(self, piece: Piece, *, whole: bool) -> None:
        """In the middle of a long log, the last lines of each piece are enough to show that the job went on."""
        start = 0 if whole else max(0, len(piece.text) - _SAMPLE)
        for line in piece.lines_at(word.start() for word in _WORD.finditer(piece.text, start)):
            if step := step_of(line):
                self._add(line, step)

    def _add(self, line: Line, step: str) -> None:
        self._first_lines.setdefault(line.file, line.number)
        for label in (line.label, None):
            steps = self._steps[line.file, label]
            steps.pop(step, None)
            steps[step] = line.number
            if len(steps) > _MAX_KEPT:
                del steps[next(iter(steps))]
        if line.rank is not None:
            self.ranks.add(line.rank)

    def ran_before(self, line: Line) -> bool:
        """Whether the log shows the job at work before this line, so that nothing which led to it is cut off."""
        return line.number > min(self._first_lines.get(line.file, _LONG_LOG), _LONG_LOG)

    def steps_after(self, line: Line, *, of_any_writer: bool) -> int:
        """Count the different steps that were reported after this line, up to a few. To finish counts as two."""
        steps = self._steps[line.file, None if of_any_writer else line.label]
        later = [step for step, number in steps.items() if number > line.number]
        return len(later) + later.count(_FINISHED)

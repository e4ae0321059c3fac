"""What the notes in a job's log have in common.

They are found in two ways. A rank sees by itself that it leaks or turns NaN, so the `lookout` has the job judged only
then. A delay shows only beside other ranks, so `delay_notes` compares their sums now and then.
"""

from __future__ import annotations

from collections.abc import Iterable

MUCH_MORE = 2.0  # a delay or a leak is told again once it is so many times as large


def as_notes(notes: Iterable[str]) -> str:
    from allranks.views.text import printable

    return "\n".join(f"note: {printable(note)}" for note in notes)

"""The dashboard as one HTML file that needs no kernel and no network."""

from __future__ import annotations

import re

from allranks.diagnosis.findings import Verdict
from allranks.trace.cell import Cell
from allranks.views.html import templates
from allranks.views.library import library
from allranks.views.model import Model
from allranks.views.schema import LayerJson
from allranks.views.timeline import Timeline

_MAX_UNMERGED_SPANS = 50_000


def page(cell: Cell, verdict: Verdict) -> str:
    """Return the text of the file, with the scripts and all data inside."""
    model = Model(cell, verdict)
    data = model.json()
    timeline = data["timeline"]
    if timeline and timeline["layers"][0]["grain"]:
        timeline["layers"].extend(_finer_layers(model.timeline))
    # Inside a script element, `</script` would end it, and `<!--` would change how it is parsed.
    script = re.sub(r"<(?=/script|!--)", r"\\x3c", library(), flags=re.IGNORECASE)
    return templates.get_template("page.html").render(model=data, cause=verdict.cause, script=script)


def _finer_layers(timeline: Timeline) -> list[LayerJson]:
    """Make the detail for zooming in ahead of time, since the file has no kernel to ask."""
    whole_cell = timeline.layer(0.0, timeline.extent, budget=_MAX_UNMERGED_SPANS // 5)
    if not whole_cell["grain"]:
        return [whole_cell]
    start, end = timeline.around_divergence(_MAX_UNMERGED_SPANS)
    return [whole_cell, timeline.layer(start, end, budget=2 * _MAX_UNMERGED_SPANS)]

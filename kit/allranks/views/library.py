"""Bundle the JavaScript that draws a dashboard, for both the widget and the offline page."""

from __future__ import annotations

import functools
import json
from importlib import resources

from allranks.views import palette

_SCRIPTS = ("common.js", "timeline.js", "chart.js", "panel.js", "dashboard.js")


def static(name: str) -> str:
    """Return the text of a file in the `static` folder."""
    return resources.files("allranks.views").joinpath("static", name).read_text(encoding="utf-8")


@functools.cache
def library() -> str:
    """Return one JavaScript module that exports `mount`.

    It includes the plotly.js of the installed plotly package, so that the browser fetches nothing.
    """
    plotly = resources.files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8")
    looks = {style: look._asdict() for style, look in palette.LOOKS.items()}
    colours = {
        "culprit": palette.CULPRIT,
        "differs": palette.DIFFERS,
        "late": palette.LATE,
        "grows": palette.GROWS,
        "running": palette.RUNNING,
        "selected": palette.SELECTED,
        "neutral": palette.NEUTRAL,
    }
    return "\n".join(
        [
            # plotly.js exports itself through `module`. Hiding `define` keeps it away from a notebook's RequireJS.
            f"const Plotly = ((module, define) => {{\n{plotly}\n;return module.exports; }})({{ exports: {{}} }});",
            f"const STYLE_SHEET = {json.dumps(static('dashboard.css'))};",
            f"const LOOKS = {json.dumps(looks)};",
            f"const COLOURS = {json.dumps(colours)};",
            *map(static, _SCRIPTS),
        ]
    )

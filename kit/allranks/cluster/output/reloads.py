"""Reach a page that was reloaded while a --background cell ran.

Such a page no longer takes updates of the cell's displays, and would never show the rest of its output. But it does
ask the kernel for the state of each widget.
So the cell leaves an empty widget below its two displays, and fills it at the end. A page that was not reloaded gets
the updates, and one of them removes the widget, which a saved notebook could not show.
"""

from __future__ import annotations

from collections.abc import Iterable

from allranks.cluster.output.markup import Bundle

_RUNNING = (
    "This --background cell was still running when this was shown, so it has no verdict here yet. "
    "If none comes, `%ranks status` gives it, as long as the ranks run."
)
# Without its kernel, a widget is only a line of text that complains.
_HIDE_COMPLAINT = ".jp-OutputArea-child:has(.allranks-running) + * .jp-OutputArea-output:not(:has(*)) {display:none}"
_HIDE_STALE = ".jp-OutputArea-child:has(+ * .allranks-ended, + * + * .allranks-ended) {display:none}"

STILL_RUNNING = {
    "text/plain": _RUNNING,
    "text/html": f'<div class="allranks-running"><style>{_HIDE_COMPLAINT}</style><i>{_RUNNING}</i></div>',
}


class ReloadWidget:
    """The empty widget. It goes directly below `STILL_RUNNING`, which goes directly below the cell's output."""

    def __init__(self) -> None:
        import ipywidgets
        from IPython.display import display

        self._widget = ipywidgets.Output()
        view = {"model_id": self._widget.model_id, "version_major": 2, "version_minor": 0}
        bundle = {"text/plain": "", "application/vnd.jupyter.widget-view+json": view}
        self._handle = display(bundle, raw=True, display_id=True)

    def fill(self, bundles: Iterable[Bundle]) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
        hiding = {"text/html": f'<div class="allranks-ended"><style>{_HIDE_STALE}</style></div>', "text/plain": ""}
        self._widget.outputs = tuple(
            {"output_type": "display_data", "data": bundle, "metadata": {}} for bundle in (hiding, *bundles)
        )

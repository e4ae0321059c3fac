"""Let `%autoreload` in the notebook hold for the ranks too."""

from __future__ import annotations

from typing import Any


def magics_for_the_ranks(shell: Any) -> tuple[str, ...]:
    """The line magics that give another shell the autoreload settings of this one."""
    extension = shell.magics_manager.registry.get("AutoreloadMagics")
    if extension is None:
        return ()
    reloader = extension._reloader
    if not reloader.enabled:
        mode = "off"
    elif not reloader.check_all:
        mode = "explicit"
    else:
        mode = "complete" if reloader.autoload_obj else "all"
    modules = [*reloader.modules, *(f"-{name}" for name in reloader.skip_modules)]
    return "load_ext autoreload", f"autoreload {mode}", *(f"aimport {name}" for name in modules)

from pathlib import Path

from jax.experimental import multihost_utils


class WorkDir:
    def __init__(self, node):
        self.scratch = Path(f"scratch_node{node}")
        self.scratch.mkdir(exist_ok=True)
        multihost_utils.sync_global_devices("scratch ready")

    def checkpoint_folder(self):
        attempt = len(list(self.scratch.glob("*.log")))
        folder = Path.cwd() / f"attempt_{attempt}"
        multihost_utils.sync_global_devices(f"before {folder.name}")  # HERE
        return folder

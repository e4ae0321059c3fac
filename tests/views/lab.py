"""A real JupyterLab on loopback, with a notebook open in Chromium."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request

import nbformat
from playwright.sync_api import expect

from tests.views.browser import Board, Tab

# All else is as JupyterLab comes.
SETTINGS = {"@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False}}
OPTIONS = "--no-browser --allow-root --ip=127.0.0.1 --expose-app-in-browser --LabApp.extension_manager=readonly"
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"


@contextlib.contextmanager
def serve(folder):
    """Gives the notebook's address. Nothing is read from the user's own Jupyter folders, or written there."""
    for plugin, values in SETTINGS.items():
        file = folder / "JUPYTERLAB_SETTINGS_DIR" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), folder / "run.ipynb")
    homes = ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    homes += ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"]
    token = secrets.token_hex()
    env = os.environ | {name: str(folder / name) for name in homes} | {"JUPYTER_TOKEN": token, "JAX_PLATFORMS": "cpu"}
    with (folder / "lab.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *OPTIONS.split()]
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield f"{_address(server, folder, token)}lab/tree/run.ipynb?token={token}"
    finally:
        server.terminate()  # it shuts its kernels down, and they their ranks
        server.wait(60)


def _address(server, folder, token):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            address = json.loads((folder / "JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json").read_text())["url"]
            direct.open(f"{address}api/status?token={token}", timeout=30).close()
            return address
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'lab.log').read_text()}")


class Lab(Tab):
    def __init__(self, browser, address, folder):
        super().__init__(browser)
        self.folder = folder
        self.page.set_default_timeout(90_000)
        self.page.goto(address)
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def run(self, code, wait=True):
        """Run a new last cell, and give its output area."""
        # A cell that is queued behind one that fails is never run.
        expect(self.page.locator(".jp-InputPrompt", has_text="[*]")).to_have_count(0)
        script = f"""async ([code, wait]) => {{
          const notebook = {NOTEBOOK}.content, index = notebook.widgets.length - 1;
          notebook.activeCellIndex = index;
          notebook.activeCell.model.sharedModel.setSource(code);
          const done = jupyterapp.commands.execute("notebook:run-cell-and-insert-below");
          if (wait) await done;
          return index;
        }}"""
        index = self.page.evaluate(script, [code, wait])
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def show(self, code="%ranks show"):
        node = self.run(code).locator(".allranks-dashboard[data-drawn]")
        node.wait_for()
        return Board(node)

    @contextlib.contextmanager
    def opened(self, name, *, kernel):
        """Give the tab of another notebook in the folder, and close it afterwards."""
        self.command("docmanager:open", path=name, kernelPreference={"shouldStart": kernel, "canStart": kernel})
        try:
            self.page.wait_for_function(f"{NOTEBOOK}.context.path === {name!r} && {NOTEBOOK}.context.isReady")
            if kernel:
                self.wait_for_kernel()
            yield self.page.get_by_role("tabpanel", name=name)
        finally:
            self.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
            self.page.evaluate(f"{NOTEBOOK}.dispose()")
            self.command("docmanager:open", path="run.ipynb")

    def save(self):
        self.command("docmanager:save")
        return (self.folder / "run.ipynb").read_text(encoding="utf-8")

"""A real Jupyter kernel, driven as a notebook would."""

import os
import sys
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager


@dataclass
class Result:
    """The messages that one cell made the kernel send."""

    messages: list = field(default_factory=list)

    def of(self, kind):
        """The contents of the messages of one type."""
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def text(self):
        """What a saved notebook would show."""
        text = ""
        for message in self.messages:
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                text += content["text"]
            elif kind in ("display_data", "execute_result"):
                text += content["data"].get("text/plain", "")
        return text

    @property
    def outputs(self):
        """The bundles that a front end shows after these messages, blank ones included. Prints are text/plain."""
        outputs = []
        for message in self.messages:
            kind, content = message["msg_type"], message["content"]
            name = content.get("transient", {}).get("display_id")
            if kind == "stream":
                outputs.append((None, {"text/plain": content["text"]}))
            elif kind in ("display_data", "execute_result"):
                outputs.append((name, content["data"]))
            elif kind == "update_display_data":
                outputs = [(other, content["data"] if other == name else data) for other, data in outputs]
        return [data for _, data in outputs]

    @property
    def error(self):
        """The name and message of the error with which the cell failed, or None."""
        for error in self.of("error"):
            return f"{error['ename']}: {error['evalue']}"
        return None


class Kernel:
    """A kernel with the extension loaded. It works in `folder`, and keeps its temporary files in `folder/tmp`."""

    def __init__(self, folder):
        self.manager = KernelManager()
        self.manager.kernel_spec.argv[0] = sys.executable
        (folder / "tmp").mkdir()
        self.manager.start_kernel(cwd=folder, env={**os.environ, "TMPDIR": str(folder / "tmp")})
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(100)
        self.run("%load_ext allranks")

    def run(self, code, on_update=lambda text: None, typed=None):
        """Run a cell to its end. `on_update` gets the text of each display that is updated; `typed` answers prompts."""
        result = Result()

        def keep(message):
            result.messages.append(message)
            if message["msg_type"] == "update_display_data":
                on_update(message["content"]["data"].get("text/plain", ""))

        answer = None if typed is None else lambda request: self.client.input(typed)
        self.client.execute_interactive(code, output_hook=keep, stdin_hook=answer, timeout=200, stop_on_error=False)
        return result

    def follow(self, result, until):
        """Add the messages that come after a cell has returned, until the condition holds."""
        while not until(result):
            result.messages.append(self.client.get_iopub_msg(timeout=60))
        return result

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())

"""A process beside the notebook that hosts the coordinator and the arbiter, and owns the controller and engines.

The notebook holds its stdin. However the notebook ends, that pipe closes, and the hub ends everything.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import threading
import traceback
from pathlib import Path
from typing import Any, TextIO

import psutil
from traitlets import TraitError

from allranks.channel import free_port
from allranks.cluster.launch.hub_handle import last_words
from allranks.cluster.launch.launching import Launch
from allranks.cluster.launch.options import Options
from allranks.engine.bootstrap import NO_TIMER_SECONDS
from allranks.errors import AllranksError
from allranks.guard.arbiter import Arbiter
from allranks.probes.jax import jax_private

_PR_SET_CHILD_SUBREAPER = 36


class Hub:
    def __init__(self, inbox: TextIO, outbox: TextIO) -> None:
        self._inbox, self._outbox = inbox, outbox
        self._orders: dict[str, Any] = json.loads(inbox.readline())
        self._options, self._scratch = Options(**self._orders["options"]), Path(self._orders["scratch"])
        self._launch: Launch | None = None
        self._started = threading.Event()
        self._ending = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._await_the_notebook, daemon=True).start()
        try:
            asyncio.run(self._serve())
        except AllranksError as error:
            self._say(error=str(error))
        except TraitError as error:
            self._say(error=f"{error} Correct that option in the profile or in --set.")
        except subprocess.CalledProcessError as error:
            self._say(error=f"{error.cmd[0]} failed. Check the launcher's options.\n{last_words(self._scratch)}")
        except (subprocess.SubprocessError, OSError) as error:
            self._say(error=f"{error}\n{last_words(self._scratch)}".strip())
        except Exception:
            self._say(error=f"The ranks could not be started:\n{traceback.format_exc(-3)}")
        self._end()

    async def _serve(self) -> None:
        if self._options.attach is not None:
            self._say(arbiter=Arbiter(self._orders["bind"], self._orders["key"]).port)
        else:
            await self._start_cluster()
        await asyncio.Event().wait()

    async def _start_cluster(self) -> None:
        options = self._options
        if options.runtime == "mpi":
            from allranks.probes.mpi import mpi_library

            mpi_library.build_shim()  # once, and with any error before ranks start
        launch = self._launch = Launch(options, self._scratch)
        wanted = options.env.get("JAX_COORDINATOR_PORT") or os.environ.get("JAX_COORDINATOR_PORT") or "0"
        if not wanted.isdigit() or int(wanted) > 65535:
            raise AllranksError(f"JAX_COORDINATOR_PORT must be a port number, not {wanted!r}.")
        port = free_port(launch.bind, int(wanted))
        if options.runtime == "jax":
            self._coordinator = jax_private.start_coordinator(f"{launch.bind}:{port}", options.n, NO_TIMER_SECONDS)
        await launch.start_controller()
        await launch.start_engines()
        self._say(
            arbiter=Arbiter(launch.bind, self._orders["key"]).port,
            coordinator=f"{launch.address}:{port}",
            bind=launch.bind,
            address=launch.address,
            ssh=launch.uses_ssh,
            connection=await launch.connection(),
        )
        while not self._started.is_set():
            if (output := launch.failure()) is not None:
                raise AllranksError(f"The ranks ended while they started. They wrote:\n{output.strip()[-2000:]}")
            await asyncio.sleep(0.5)

    def _await_the_notebook(self) -> None:
        for _ in self._inbox:
            self._started.set()
        self._end()

    def _end(self) -> None:
        with self._ending:
            if self._launch:
                self._launch.stop_engines()
            while family := psutil.Process().children(recursive=True):
                for process in family:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                if psutil.wait_procs(family, timeout=3)[1]:
                    break
            shutil.rmtree(self._scratch, ignore_errors=True)
            os._exit(0)

    def _say(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(message), file=self._outbox, flush=True)


def main() -> None:
    with contextlib.suppress(AttributeError):  # adopt what a dead rank leaves behind, to end that too
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with open(os.dup(0)) as inbox, open(os.dup(1), "w") as outbox:
        # ssh reads its stdin and a profile may print: keep both away from the notebook's pipes.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        Hub(inbox, outbox).run()


if __name__ == "__main__":
    main()

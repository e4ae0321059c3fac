"""How long a user waits: for a start, an empty cell, a verdict, a restart and a stop. All in a real kernel."""

import statistics
import tempfile
import time
from pathlib import Path

from allranks.protocol.channel import LOOPBACK, free_port
from benchmarks.measuring import duration, interleave, report, timed
from tests.kernel import Kernel
from tests.ranks import JAX_SETUP

FIRST = "from jax.experimental import multihost_utils; multihost_utils.sync_global_devices('first')"
PLAIN_START = """
import ipyparallel as ipp
cluster = ipp.Cluster(n=4, log_level=40, profile_dir="profile")
client = cluster.start_and_connect_sync(activate=True)
client[:].scatter("rank", range(4), flatten=True)
client[:].execute('''
import jax
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.distributed.initialize("{address}", 4, rank, coordinator_bind_address="{address}",
                           cluster_detection_method="deactivate")
{first}''', block=True);
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder))

        def run(*cells):
            def all_cells():
                for cell in cells:
                    error = kernel.run(cell).error
                    assert error is None, error

            return timed(all_cells)

        def start_plain():
            return run(PLAIN_START.format(address=f"{LOOPBACK}:{free_port(LOOPBACK)}", first=FIRST))

        starts, stops, restarts = ({"ipyparallel": [], "allranks": []} for _ in range(3))
        for number in range(3):
            starts["ipyparallel"].append(start_plain())
            if number < 2:
                stops["ipyparallel"].append(run("client.close(); cluster.stop_cluster_sync()"))
            start = run("%ranks start 4")
            starts["allranks"].append(start + run(f"%%allranks\n{FIRST}"))
            restarts["ipyparallel"].append(start)
            restarts["allranks"].append(run("%ranks restart"))
            if number < 2:
                stops["allranks"].append(run("%ranks stop"))
        report("start of 4 ranks, to the first collective", starts)
        report("restart", {"start": restarts["ipyparallel"], "restart": restarts["allranks"]})
        report(
            "empty cell",
            interleave({"%%px": lambda: run("%%px\npass"), "%%allranks": lambda: run("%%allranks\npass")}, 41),
        )
        stops["ipyparallel"].append(run("client.close(); cluster.stop_cluster_sync()"))
        run(f"%%allranks\n{JAX_SETUP}\nx.sum(), x.max();")
        delays = [verdict_delay(kernel) for _ in range(9)]
        print(f"divergence to verdict: {duration(statistics.median(delays))}, at most {duration(max(delays))}")
        stops["allranks"].append(run("%ranks stop"))
        report("stop", stops)
        kernel.close()


def verdict_delay(kernel):
    result = kernel.run("%%allranks\ntime.sleep(0.3); began = time.time()\nx.sum() if rank else x.max()")
    shown = time.time()
    assert "mismatch" in result.error
    return shown - float(kernel.run("began = %ranks pull began\nmax(began.values())").text)

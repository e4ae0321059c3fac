"""The tracer of a process that has yet to run the user's code."""

import subprocess
import sys


def test_a_recorded_script_is_the_first_to_import_jax_mpi4py_and_numpy():
    code = "import sys, allranks.rank.record.rank as rank; rank.Rank()._tracer.install(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "allranks.rank.probes.tracer" in modules
    assert not {"jax", "mpi4py", "numpy"} & set(modules)

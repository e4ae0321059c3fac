"""Run the benchmarks: python -m benchmarks [PART ...]. docs/performance.md gives the method and the results."""

import importlib
import os
import sys

PARTS = (
    "survey", "overhead", "training", "mpi", "solver", "diagnosis", "scale", "growth", "dashboard", "logs", "arrays",
    "store", "sampling", "delays", "sketches", "diff",
)  # fmt: skip

os.environ.update(JAX_PLATFORMS="cpu", MPI4JAX_NO_WARN_JAX_VERSION="1")
if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(PARTS)}.")
for part in sys.argv[1:] or PARTS:
    print(f"\n## {part}", flush=True)
    importlib.import_module(f"benchmarks.{part}").main()

import os
import signal
import sys

from benchmarks.survey import main

os.environ.update(JAX_PLATFORMS="cpu", MPI4JAX_NO_WARN_JAX_VERSION="1")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that jobs are ended, and the rows so far are printed
main(*sys.argv[1:])

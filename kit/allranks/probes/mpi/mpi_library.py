"""Build the shim against the user's own MPI, and load it."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shutil
import sys
import sysconfig
from ctypes import c_char_p, c_int, c_ssize_t, c_uint64, c_void_p
from pathlib import Path

from allranks.errors import AllranksError
from allranks.probes.native.build import build, c_compiler

_SIGNATURES = {
    "allranks_trace_into": ([c_void_p, c_int], None),
    "allranks_at": ([c_uint64, c_int], None),
    "allranks_begin": ([c_ssize_t, c_char_p, c_char_p, c_int, c_int], c_int),
    "allranks_handle": ([c_uint64], c_ssize_t),
    "allranks_renew": ([c_uint64], None),
    "allranks_wrap": ([c_int, c_void_p], c_void_p),
}


def build_shim() -> Path:
    if importlib.util.find_spec("mpi4py") is None:
        raise AllranksError("MPI ranks need mpi4py, which is not installed. Install allranks with its mpi extra.")
    named = os.environ.get("MPICC")
    if named:
        wrapper = shutil.which(named)
    else:  # an MPI from PyPI lies beside this Python, which need not be on PATH
        wrapper = shutil.which("mpicc", path=sysconfig.get_path("scripts")) or shutil.which("mpicc")
    if wrapper is None:
        raise AllranksError(
            f"Tracing MPI needs {named or 'mpicc'}, which is not on PATH. Load your cluster's MPI module, "
            "set MPICC, or on a laptop: pip install mpich."
        )
    c_compiler("Tracing MPI")  # mpicc is only a wrapper around one
    real = Path(wrapper).resolve()
    return build("mpi_shim.c", wrapper, identity=f"{real} {real.stat().st_mtime_ns}")


def load_shim() -> ctypes.CDLL:
    if "mpi4py.MPI" in sys.modules and not hasattr(ctypes.CDLL(None), "allranks_at"):
        raise AllranksError(
            "mpi4py.MPI was imported before allranks could load its shim, so MPI calls would go unseen. Remove the "
            "import from startup files. Engines to attach to must be started as `mpiexec python -m allranks.engine`."
        )
    shim = ctypes.CDLL(str(build_shim()), ctypes.RTLD_GLOBAL)
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(shim, name, None)  # allranks_wrap needs XLA's headers
        if function:
            function.argtypes, function.restype = arguments, result
    return shim

"""Find the MPI library that mpi4py uses, and load a shim that was built for it."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
from ctypes import c_char_p, c_int, c_ssize_t, c_uint64, c_void_p
from pathlib import Path

from allranks.errors import AllranksError
from allranks.probes.mpi.shim_build import build_shim

_SIGNATURES = {
    "allranks_trace_into": ([c_void_p, c_int], None),
    "allranks_at": ([c_uint64, c_int, c_int], None),
    "allranks_check_buffers": ([c_int, ctypes.c_int64], None),
    "allranks_begin": ([c_ssize_t, c_char_p, c_char_p, c_int, c_int], c_int),
    "allranks_handle": ([c_uint64], c_ssize_t),
    "allranks_renew": ([c_uint64], None),
    "allranks_wrap": ([c_int, c_void_p], c_void_p),
}


class NoLibrary(AllranksError):
    """mpi4py is installed, but finds no MPI in this process."""


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("symbol", c_char_p), ("address", c_void_p))


def load_shim() -> ctypes.CDLL:
    if "mpi4py.MPI" in sys.modules and not hasattr(ctypes.CDLL(None), "allranks_at"):
        raise AllranksError(
            "mpi4py.MPI was imported before allranks could load its shim, so MPI calls would go unseen. Remove the "
            "import from startup files. Engines to attach to must be started as `mpiexec python -m allranks.engine`."
        )
    file = build_shim(load_library())
    try:
        shim = ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise AllranksError(
            f"The MPI shim cannot be loaded ({error}). Delete {file} to have it built again, "
            "or set XDG_CACHE_HOME to a folder that is not mounted noexec."
        ) from None
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(shim, name, None)  # allranks_wrap needs XLA's headers
        if function:
            function.argtypes, function.restype = arguments, result
    return shim


def load_library() -> Path:
    """Load the MPI that importing mpi4py.MPI would load, without starting it. Returns its file.

    Only the dynamic loader can say which that is, so we have it open mpi4py's extension, and look what came with it.
    """
    process, extension = ctypes.CDLL(None), _open_extension()
    try:
        scope = process if hasattr(process, "PMPI_Init") else extension  # a preloaded MPI comes first
        found = _DlInfo()
        if not (hasattr(scope, "PMPI_Init") and process.dladdr(scope.PMPI_Init, ctypes.byref(found))):
            raise AllranksError("mpi4py's MPI has no profiling interface. Build mpi4py against a shared MPI library.")
        library = Path(os.fsdecode(found.file)).resolve()
        ctypes.CDLL(str(library))  # so that it stays
    finally:
        process.dlclose(c_void_p(extension._handle))  # its calls are bound anew at the import, and then to the shim
    return library


def _open_extension() -> ctypes.CDLL:
    if importlib.util.find_spec("mpi4py") is None:
        raise AllranksError("MPI ranks need mpi4py, which is not installed. Install allranks with its mpi extra.")
    try:
        spec = importlib.util.find_spec("mpi4py.MPI")  # a wheel looks for an MPI here, and picks its extension by that
        if spec and spec.origin:
            return ctypes.CDLL(spec.origin)
        reason = "it has no extension for this MPI"
    except (OSError, RuntimeError) as error:
        reason = "; ".join(str(error).splitlines()[:2])
    raise NoLibrary(
        f"mpi4py cannot load an MPI library ({reason}). "
        "Load your cluster's MPI module, or on a laptop: pip install mpich."
    )

"""Find the MPI library that mpi4py uses, and load a shim that was built for it."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from ctypes import c_char_p, c_int, c_ssize_t, c_uint64, c_void_p
from pathlib import Path
from types import ModuleType

from allranks.errors import AllranksError
from allranks.rank.probes.mpi.library_loads import mpi_behind
from allranks.rank.probes.mpi.shim_build import build_shim

_SIGNATURES = {
    "allranks_trace_into": ([c_void_p, c_int], None),
    "allranks_check_buffers": ([c_int, ctypes.c_int64], None),
    "allranks_handle": ([c_uint64], c_ssize_t),
    "allranks_disguise": ([c_ssize_t, c_ssize_t], None),
    "allranks_misdeclared": ([c_char_p, c_char_p, c_char_p], None),
    "allranks_take_refusal": ([], ctypes.py_object),
    "allranks_rebind": ([c_void_p, c_void_p], c_int),
    "allranks_renew": ([c_uint64, c_int], c_int),
    "allranks_wrap": ([c_int, c_void_p], c_void_p),
}


class NoLibrary(AllranksError):
    """mpi4py is installed, but finds no MPI in this process."""


def load_shim(library: Path, *, for_mpi4py: bool) -> ctypes.CDLL:
    """Load the shim for the MPI in `library`.

    Only the one `for_mpi4py` is open to all that is loaded later. Any other could lead mpi4py to another MPI than its
    own.
    """
    file = build_shim(library)
    try:
        shim = ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL if for_mpi4py else ctypes.RTLD_LOCAL)
    except OSError as error:
        raise AllranksError(
            f"The MPI shim cannot be loaded ({error}). Delete {file} to have it built again, "
            "or set XDG_CACHE_HOME to a folder that is not mounted noexec."
        ) from None
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(shim, name, None)  # allranks_wrap needs XLA's headers, and allranks_rebind Linux
        if function:
            function.argtypes, function.restype = arguments, result
    return shim


def builtins_of(shim: ctypes.CDLL) -> ModuleType:
    """A module with the functions of native/mpi_builtins.h."""
    module = ModuleType("allranks_shim")
    ctypes.PYFUNCTYPE(c_int, ctypes.py_object)(("allranks_add_builtins", shim))(module)
    return module


def rebind(shim: ctypes.CDLL, library: Path) -> bool:
    """Lead the MPI calls of all libraries that are loaded by now to the shim. Returns whether that worked."""
    if not hasattr(shim, "allranks_rebind"):
        return False
    return bool(shim.allranks_rebind(ctypes.CDLL(str(library))._handle, shim._handle))


def load_library() -> Path:
    """Load the MPI that importing mpi4py.MPI would load, without starting it. Returns its file.

    Only the dynamic loader can say which that is, so we have it open mpi4py's extension, and look what came with it.
    """
    if "mpi4py.MPI" in sys.modules and not hasattr(ctypes.CDLL(None), "allranks_configure"):
        raise AllranksError(
            "mpi4py.MPI was imported before allranks could load its shim, so MPI calls would go unseen. Remove the "
            "import from startup files. Engines to attach to must be started as `mpiexec python -m allranks.engine`."
        )
    process, extension = ctypes.CDLL(None), _open_extension()
    try:
        library = mpi_behind(process._handle) or mpi_behind(extension._handle)  # a preloaded MPI comes first
        if library is None:
            raise AllranksError("mpi4py's MPI has no profiling interface. Build mpi4py against a shared MPI library.")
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

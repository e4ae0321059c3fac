"""Notice when the program loads a library that calls MPI, such as parallel HDF5.

Every process installs this, so it imports little and costs one look-up for each library that is loaded.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

from allranks.rank.probes.patching import Patches

_IF_LOADED = os.RTLD_LAZY | os.RTLD_NOLOAD


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("symbol", c_char_p), ("address", c_void_p))


# They keep the GIL, as the interpreter's own calls of them do.
_dlopen = ctypes.PYFUNCTYPE(c_void_p, c_char_p, c_int)(("dlopen", ctypes.pythonapi))
_dlclose = ctypes.PYFUNCTYPE(c_int, c_void_p)(("dlclose", ctypes.pythonapi))
_dlsym = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_char_p)(("dlsym", ctypes.pythonapi))
_dladdr = ctypes.PYFUNCTYPE(c_int, c_void_p, ctypes.POINTER(_DlInfo))(("dladdr", ctypes.pythonapi))


def mpi_behind(handle: int) -> Path | None:
    """The file of the MPI that a loaded library is linked with."""
    found = _DlInfo()
    if not _dladdr(_dlsym(handle, b"PMPI_Init"), found):
        return None
    return Path(os.fsdecode(found.file)).resolve()


def watch(patches: Patches, on_load: Callable[[Path], None]) -> None:
    """Call `on_load` with an MPI's file whenever a library that uses it has been loaded, before that is called."""

    def look_at(file: object, flags: int) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        handle = _dlopen(os.fsencode(file), flags)
        if not handle:
            return
        mpi = mpi_behind(handle)
        if mpi and handle != _dlopen(os.fsencode(mpi), _IF_LOADED):  # MPI itself makes none of the program's calls
            on_load(mpi)
        if flags == _IF_LOADED:
            _dlclose(handle)  # the program may want to unload it

    def open_with_ctypes(library: Any, *args: Any, **kwargs: Any) -> None:
        try:
            plain_ctypes(library, *args, **kwargs)
        except OSError as error:
            if error.__traceback__:
                error.__traceback__ = error.__traceback__.tb_next  # without this frame
            raise
        look_at(library._name, _IF_LOADED)

    def hook_cffi() -> None:
        def open_with_cffi(name: object, *args: Any) -> object:
            library = plain_cffi(name, *args)
            look_at(name, _IF_LOADED)
            return library

        plain_cffi = patches.wrap(sys.modules["_cffi_backend"], "load_library", open_with_cffi)

    plain_ctypes = patches.wrap(ctypes.CDLL, "__init__", open_with_ctypes)
    patches.on_import("_cffi_backend", hook_cffi)
    patches.set(ExtensionFileLoader, "create_module", _LookFirst(look_at))


class _LookFirst:
    """Loads an extension's file just ahead of Python, since its initialisation may already call MPI.

    It acts when the method is looked up, so tracebacks and warnings of an import show no frame of ours.
    """

    def __init__(self, look_at: Callable[[object, int], None]) -> None:
        self._look_at, self._method = look_at, ExtensionFileLoader.create_module

    def __get__(self, loader: ExtensionFileLoader | None, owner: type | None = None) -> Any:
        path = getattr(loader, "path", None)
        if isinstance(path, str) and os.sep in path:  # the loader would search for any other
            self._look_at(path, sys.getdlopenflags())
        return self._method.__get__(loader, owner)

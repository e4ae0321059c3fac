"""Build the shim for one MPI library. Any mpicc may belong to another MPI, so its headers are checked against that."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from allranks.errors import AllranksError
from allranks.rank.probes.native import build

_SOURCE = "mpi_shim.c"
_WRAPPERS = ("mpicc", "mpicc.mpich", "mpicc.openmpi")
# Handles and constants differ between Open MPI, MPICH with its descendants, and the rest. These names tell them apart.
_FAMILY_MARKS = ("ompi_mpi_comm_world", "MPIR_Dup_fn")


def build_shim(library: Path) -> Path:
    """Return the file of the shim for the MPI in `library`, from the cache or else newly built."""
    named, plain = _named_compiler(), build.c_compiler("Tracing MPI")  # mpicc is only a wrapper around one

    def make(out: Path) -> None:
        failures = []
        for compiler in _compilers(library, named, plain):
            try:
                return compile_shim(compiler, library, out)
            except AllranksError as error:
                failures.append(str(error))
        raise AllranksError(
            f"Tracing MPI needs the headers of {library}, which mpi4py uses, and no compiler here has them. "
            f"Load that MPI's module, install its development package, or set MPICC to its mpicc. {failures[0]}"
        )

    return build.cached(_SOURCE, [library, library.stat().st_mtime_ns, named], make)


def compile_shim(compiler: list[str], library: Path, out: Path) -> None:
    """Compile the shim to `out`, if `compiler` has the headers of `library`. Other files are written beside it."""
    symbols, includer = ctypes.CDLL(str(library)), out.with_name("mpi_header.c")
    includer.write_text("#include <mpi.h>\n")
    declared = set(re.findall(r"\w+", build.run_compiler(compiler, includer, ["-E"])))
    for mark in _FAMILY_MARKS:
        if (mark in declared) != hasattr(symbols, mark):
            raise AllranksError(f"{shlex.join(compiler)} belongs to another MPI.")
    out.with_name("mpi_functions.h").write_text(_functions_header(declared, symbols))
    # A wrapper appends its own library, which must not be loaded into the job.
    no_other = "-Wl,-dead_strip_dylibs" if sys.platform == "darwin" else "-Wl,--as-needed"
    build.compile_library(compiler, _SOURCE, out, [f"-I{out.parent}", no_other, str(library)])


def _functions_header(declared: set[str], symbols: ctypes.CDLL) -> str:
    """Write a header that says which functions the library has, of those that its own headers declare."""
    names = set()
    for name in declared:
        if name.startswith("PMPI_"):
            # Newer forms too: headers that lack them then fail to compile, where the calls would go unseen.
            names.update([name, f"{name}_c", f"{name}_init"])
    lines = []
    for name in sorted(names):
        if hasattr(symbols, name):
            lines.append(f"#define HAS_{name.removeprefix('PMPI_')} 1\n")
    return "".join(lines)


def _named_compiler() -> list[str]:
    """The command in MPICC, which may have arguments. Empty if that is not set."""
    text = os.environ.get("MPICC", "")
    if shutil.which(text):  # a path, which may hold spaces
        return [text]
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise AllranksError(f"MPICC is no command: {error}. Correct it, or unset it.") from None
    if words and not shutil.which(words[0]):
        raise AllranksError(
            f"Tracing MPI needs {words[0]}, which is not on PATH. Load your cluster's MPI module, or unset MPICC."
        )
    return words


def _compilers(library: Path, named: list[str], plain: str) -> Iterator[list[str]]:
    """Yield the compilers that may have the headers of `library`, the likeliest first."""
    if named:
        yield named
    prefixes = library.parents[1:3]  # of lib, or of a folder inside that
    for prefix in prefixes:
        if (prefix / "include" / "mpi.h").exists():
            yield [plain, f"-I{prefix / 'include'}"]
    folders = [f"{prefix}/bin" for prefix in prefixes]
    folders += [sysconfig.get_path("scripts"), *os.get_exec_path()]
    tried = set()
    for folder, name in itertools.product(folders, _WRAPPERS):
        wrapper = shutil.which(name, path=folder)
        if wrapper and wrapper not in tried:
            tried.add(wrapper)
            yield [wrapper]
    yield [plain]  # on a Cray it knows MPI

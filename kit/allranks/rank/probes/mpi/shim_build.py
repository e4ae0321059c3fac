"""Build the shim for one MPI library. Any mpicc may belong to another MPI, so its headers are checked against that."""

from __future__ import annotations

import ctypes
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
    """Writes other files beside `out`."""
    symbols, includer = ctypes.CDLL(str(library)), out.with_name("mpi_header.c")
    includer.write_text("#include <mpi.h>\n")
    declared = set(re.findall(r"\w+", build.run_compiler(compiler, includer, ["-E"])))
    if any((mark in declared) != hasattr(symbols, mark) for mark in _FAMILY_MARKS):
        raise AllranksError(f"{shlex.join(compiler)} belongs to another MPI.")
    # Newer forms too: headers that lack them then fail to compile, where the calls would go unseen.
    names = {name + form for name in declared if name.startswith("PMPI_") for form in ("", "_c", "_init")}
    present = [name.removeprefix("PMPI_") for name in sorted(names) if hasattr(symbols, name)]
    out.with_name("mpi_functions.h").write_text("".join(f"#define HAS_{name} 1\n" for name in present))
    # A wrapper appends its own library, which must not be loaded into the job.
    no_other = "-Wl,-dead_strip_dylibs" if sys.platform == "darwin" else "-Wl,--as-needed"
    build.compile_library(compiler, _SOURCE, out, [f"-I{out.parent}", no_other, str(library)])


def _named_compiler() -> list[str]:
    """MPICC, which may have arguments."""
    text = os.environ.get("MPICC", "")
    try:
        words = [text] if shutil.which(text) else shlex.split(text)
    except ValueError as error:
        raise AllranksError(f"MPICC is no command: {error}. Correct it, or unset it.") from None
    if words and not shutil.which(words[0]):
        raise AllranksError(
            f"Tracing MPI needs {words[0]}, which is not on PATH. Load your cluster's MPI module, or unset MPICC."
        )
    return words


def _compilers(library: Path, named: list[str], plain: str) -> Iterator[list[str]]:
    """The likeliest first."""
    if named:
        yield named
    prefixes = library.parents[1:3]  # of lib, or of a folder inside that
    for prefix in prefixes:
        if (prefix / "include" / "mpi.h").exists():
            yield [plain, f"-I{prefix / 'include'}"]
    folders = [*(f"{prefix}/bin" for prefix in prefixes), sysconfig.get_path("scripts"), *os.get_exec_path()]
    wrappers = (shutil.which(name, path=folder) for folder in folders for name in _WRAPPERS)
    yield from ([wrapper] for wrapper in dict.fromkeys(wrappers) if wrapper)
    yield [plain]  # on a Cray it knows MPI

"""Compile a C file of ours against what this machine has, once."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from allranks.cache import cache_folder
from allranks.errors import AllranksError

SOURCES = Path(__file__).parent
_FFI_HEADER = "xla/ffi/api/c_api.h"


def c_compiler(purpose: str) -> str:
    """Find a C compiler. `purpose` begins the error if there is none."""
    for name in (os.environ.get("CC", "cc"), "cc", "gcc", "clang"):
        if found := shutil.which(name):
            return found
    raise AllranksError(f"{purpose} needs a C compiler, and none is on PATH. Install gcc or clang, or set CC.")


def xla_headers() -> Path | None:
    """The folder of XLA's FFI headers, found without importing jaxlib."""
    spec = importlib.util.find_spec("jaxlib")
    if not spec or not spec.origin:
        return None
    folder = Path(spec.origin).parent / "include"
    if not (folder / _FFI_HEADER).exists():
        return None
    return folder


def build(source: str, compiler: str, flags: Sequence[str] = ()) -> Path:
    """Return the shared library for `source`, the name of one of our C files, from the cache or else newly built."""
    return cached(source, [compiler, *flags], lambda out: compile_library([compiler], source, out, flags))


def cached(source: str, identity: Sequence[object], make: Callable[[Path], None]) -> Path:
    """The library that `make` writes, in a folder of its own. `identity` is what it depends on besides our files."""
    headers = xla_headers()
    inputs = [SOURCES / source, *sorted(SOURCES.glob("*.h"))]
    if headers:
        inputs.append(headers / _FFI_HEADER)
    recipe = repr([*identity, platform.machine(), platform.libc_ver()]).encode()
    hashed = hashlib.sha256(recipe)
    for path in inputs:
        hashed.update(path.read_bytes())
    key = hashed.hexdigest()[:16]
    library = cache_folder() / f"{Path(source).stem}-{key}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            make(Path(scratch, "out.so"))
            os.replace(Path(scratch, "out.so"), library)  # several ranks may build at once
    return library


def compile_library(compiler: Sequence[str], source: str, out: Path, flags: Sequence[str]) -> None:
    """Compile one of our C files to the shared library `out`, with XLA's headers if jaxlib has them."""
    includes = []
    if headers := xla_headers():
        includes = ["-DWITH_XLA", f"-I{headers}"]
    run_compiler(compiler, SOURCES / source, ["-O2", "-shared", "-fPIC", *includes, *flags, "-o", str(out)])


def run_compiler(compiler: Sequence[str], source: Path, flags: Sequence[str]) -> str:
    """Run a compiler on a file, and return what it prints."""
    command = [*compiler, str(source), *flags]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise AllranksError(f"{compiler[0]} cannot be started: {error.strerror}. Choose another compiler.") from None
    if result.returncode:
        raise AllranksError(
            f"{shlex.join(compiler)} could not compile {source.name}. Check that it can build a C program here. "
            f"It said:\n{(result.stderr or result.stdout)[-1500:]}"
        )
    return result.stdout

"""Compile a C file of ours against what this machine has, once."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from allranks.cache import cache_folder
from allranks.errors import AllranksError

SOURCES = Path(__file__).parent
_FFI_HEADER = "xla/ffi/api/c_api.h"


def c_compiler(purpose: str) -> str:
    for name in (os.environ.get("CC"), "cc", "gcc", "clang"):
        found = name and shutil.which(name)
        if found:
            return found
    raise AllranksError(f"{purpose} needs a C compiler, and none is on PATH. Install gcc or clang, or set CC.")


def xla_headers() -> Path | None:
    """The folder of XLA's FFI headers, found without importing jaxlib."""
    spec = importlib.util.find_spec("jaxlib")
    if not spec or not spec.origin:
        return None
    folder = Path(spec.origin).parent / "include"
    return folder if (folder / _FFI_HEADER).exists() else None


def build(source: str, compiler: str, flags: Sequence[str] = (), identity: str = "") -> Path:
    """The shared library for `source`. `identity` names whatever else it depends on, such as the MPI library."""
    headers = xla_headers()
    inputs = [SOURCES / source, *sorted(SOURCES.glob("*.h"))]
    if headers:
        inputs.append(headers / _FFI_HEADER)
    recipe = repr([compiler, flags, identity, platform.machine(), platform.libc_ver()]).encode()
    key = hashlib.sha256(b"".join([recipe, *(path.read_bytes() for path in inputs)])).hexdigest()[:16]
    library = cache_folder() / f"{Path(source).stem}-{key}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            includes = ["-DWITH_XLA", f"-I{headers}"] if headers else []
            command = [compiler, "-O2", "-shared", "-fPIC", *includes, str(SOURCES / source), *flags]
            result = subprocess.run([*command, "-o", f"{scratch}/out.so"], capture_output=True, text=True, check=False)
            if result.returncode:
                raise AllranksError(
                    f"{compiler} could not compile {source}. Check that it can build a C program here. It said:\n"
                    + (result.stderr or result.stdout)[-1500:]
                )
            os.replace(f"{scratch}/out.so", library)  # several ranks may build at once
    return library

"""Tell the user's files from those of libraries by their paths alone, since a log comes from another machine."""

from __future__ import annotations

import functools
import re
import sys

from allranks.trace.entries.base import Frame

_INSTALLED = (
    r"/(?:site|dist)-packages/|\.egg/",
    r"/lib(?:64)?/(?:python|pypy)[0-9]",  # the standard library, also of conda and pyenv
    r"(?:env|conda|/usr|/local)\S*/bin/[^/.]+$",  # the console script of an installed package
    r"\.runfiles/[^/]*(?:pip|pypi|rules_python|python_?3)|bazel\S*/external/|/third_party/py/",
    r"^/<|\.(?:pyx|pxi|pxd)$",  # frozen modules, and Cython
)
# A library may also lie in a checkout, as an editable install does. A user's folder may be called `jax` or `flax`
# too, so the folders below it decide.
_PACKAGES = (
    "jax|jaxlib|mpi4py|mpi4jax|numpy|scipy|flax|optax|orbax|keras|equinox|haiku|chex|grain|netket|veros|absl|h5py|"
    "torch|tensorflow|ray|hydra|submitit|tqdm|pytest|_pytest|pluggy|allranks"
)
_CHECKED_OUT = (
    rf"/(?:{_PACKAGES})/_(?:src|internal|core|private)/",
    rf"/({_PACKAGES})/(?:src/|kit/|python/)?\1/",
    r"/jax/(?:experimental|interpreters|numpy)/|/jaxlib/xla_|/flax/(?:core|linen|nnx)/|/orbax/checkpoint/",
    r"/keras/src/|/absl/app\.py|/allranks/(?:rank|frontends)/",
)
_LIBRARY = re.compile("|".join((*_INSTALLED, *_CHECKED_OUT)))
# Python on Windows has no version in its path, and py-spy gives only what follows the folder of a package.
_FIRST_NAME = re.compile(r"(?:[A-Za-z]:/.*?/[Ll]ib/)?(\w+)(?:/|\.py$)")


def frame_at(file: str, line: int, function: str) -> Frame:
    """Make the frame that a log tells of."""
    is_script = function == "<module>" and "/" not in file  # which may be called profile.py
    return Frame(file, line, function, user=not _is_library(file.replace("\\", "/"), is_script))


@functools.lru_cache(maxsize=4096)
def _is_library(path: str, is_script: bool) -> bool:
    if _LIBRARY.search(f"/{path}"):
        return True
    first = _FIRST_NAME.match(path)
    if first is None or is_script:
        return False
    return first[1] in sys.stdlib_module_names or first[1] in _PACKAGES.split("|")

"""The versions and options that should be equal on all ranks."""

from __future__ import annotations

import os
import platform
import re
import sys

from allranks.rank.probes.jax.private import backends, versions
from allranks.runtimes.nccl import ras_port
from allranks.trace import privacy
from allranks.trace.entries.process import PAIRING, RAS_PORT
from allranks.verbose import tolerate

# No other environment variable is ever stored: they hold secrets.
ALLOWED_VARIABLES = (
    "XLA_FLAGS", "JAX_PLATFORMS", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "PYTHONHASHSEED",
    "NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "MPI4JAX_USE_CUDA_MPI", "LIBTPU_INIT_ARGS",
)  # fmt: skip
_PACKAGES = ("jax", "jaxlib", "numpy", "mpi4py", "mpi4jax", "netket", "flax")
# These differ between healthy ranks, or may hold addresses and paths.
_LEFT_OUT = ("visible_devices", "address", "_dir", "_file", "_to", "_target", "_path")
_PLATFORM_OPTIONS = ("jax_platforms", "jax_platform_name")
_FLAG_VALUE = re.compile(r"""(?<==)("[^"]*"|'[^']*'|\S+)""")
_SWITCH_OR_NUMBER = re.compile(r"true|false|[-+.\de]{1,12}", re.IGNORECASE)


def current() -> dict[str, str]:
    """The settings of this process by name, without private text. It starts no backend."""
    settings = {"python": platform.python_version()}
    for name in _PACKAGES:
        version = getattr(sys.modules.get(name), "__version__", "")
        if version:
            settings[name] = str(version)
    for name in ALLOWED_VARIABLES:
        if name in os.environ:
            settings[name] = _FLAG_VALUE.sub(_public_value, os.environ[name])
    if port := ras_port(os.environ):
        settings[RAS_PORT] = port
    if hasattr(sys.modules.get("jax"), "config"):
        settings |= _jax_options()
    return settings


def _public_value(value: re.Match[str]) -> str:
    """A flag's value, concealed unless it is a switch or a number. It may be a path, or any other text."""
    if _SWITCH_OR_NUMBER.fullmatch(value[0]):
        return value[0]
    return privacy.conceal(value[0])


def _jax_options() -> dict[str, str]:
    jax = sys.modules["jax"]
    options = {}
    for name, value in jax.config.values.items():
        is_left_out = name.endswith(_LEFT_OUT) or "mtls" in name
        if is_left_out or not isinstance(value, int | float | str | None):
            continue
        kind = jax.config.meta.get(name, [type(value)])[0]  # "enum" for a choice among words
        options[name] = str(value)
        is_free_text = kind is str and name not in _PLATFORM_OPTIONS
        if value and is_free_text:
            options[name] = privacy.conceal(str(value))
    with tolerate("read JAX's backend", AttributeError, ImportError):  # a JAX whose private names have moved
        if backends.backend_is_up():
            options["backend"] = jax.default_backend()
            options[PAIRING] = "program" if versions.pairs_by_source_location(options["backend"]) else "order"
    return options

"""How the versions and platforms of JAX differ in what they do."""

from __future__ import annotations

import functools
import importlib

GPU_PLATFORMS: tuple[str, ...] = ("gpu", "cuda", "rocm")  # their compiler chooses among algorithms by timing them


@functools.cache
def version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("jaxlib.version").__version__.split(".")[:2]))


def pairs_by_source_location(platform: str) -> bool:
    """From 0.12 on, gloo pairs collectives by an executable's fingerprint, which covers its source lines."""
    return platform == "cpu" and version() >= (0, 12)


def timeout_flags() -> list[str]:
    """The timers with which XLA ends a process that waits. It aborts on a flag that it does not know."""
    flags = ["xla_gpu_first_collective_call_terminate_timeout_seconds", "xla_gpu_executable_terminate_timeout"]
    if version() >= (0, 9):
        flags += ["xla_cpu_collective_call_terminate_timeout_seconds", "xla_cpu_collective_timeout_seconds"]
    return flags

"""Import NumPy in a process of our own, which multiplies no matrices."""

from __future__ import annotations

import os

_THREADS = "OPENBLAS_NUM_THREADS"


def load_numpy_without_threads() -> None:
    """OpenBLAS would start a thread for each core, and each spins for 0.1 s. Our children keep the user's setting."""
    users = os.environ.get(_THREADS)
    os.environ[_THREADS] = "1"
    try:
        import numpy  # noqa: F401
    finally:
        if users is None:
            del os.environ[_THREADS]
        else:
            os.environ[_THREADS] = users

"""Which GPUs a process sees. No driver is started for this: a script may still have to configure it."""

from __future__ import annotations

import os
from pathlib import Path

from allranks.protocol.engine import Gpus

DEVICES = Path("/dev")

_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK",
)  # fmt: skip
_FILES = ("nvidia[0-9]*", "dri/renderD*", "dxg")  # of NVIDIA, of AMD and Intel, and of WSL


def visible() -> Gpus:
    """Slurm confines a task by denying it the other GPUs' files, and then numbers the task's own from 0."""
    files = (file for pattern in _FILES for file in DEVICES.glob(pattern))
    return Gpus(
        variables=tuple((name, os.environ[name]) for name in _VARIABLES if name in os.environ),
        files=tuple(sorted(file.name for file in files if os.access(file, os.R_OK | os.W_OK))),
    )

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
    """Return the variables that choose GPUs, and the device files that this process may use.

    Slurm confines a task by denying it the other GPUs' files, and then numbers the task's own from 0.
    """
    usable = []
    for pattern in _FILES:
        for file in DEVICES.glob(pattern):
            if os.access(file, os.R_OK | os.W_OK):
                usable.append(file.name)
    variables = tuple((name, os.environ[name]) for name in _VARIABLES if name in os.environ)
    return Gpus(variables, tuple(sorted(usable)))

"""How a cluster is to be started."""

from __future__ import annotations

import re
from typing import Any

from msgspec import field

from allranks.errors import AllranksError
from allranks.protocol.message import WireMessage, encode

RUNTIMES = ("jax", "mpi")
LAUNCHERS = ("local", "mpi", "ssh", "slurm")
MAX_LIVE_RANKS = 1024


class Options(WireMessage, frozen=True):
    """The options of `%ranks start` or `%ranks attach`. The notebook sends them to the hub as they are."""

    n: int = 2
    runtime: str = "jax"
    devices: int | None = 1  # None leaves it to a script
    env: dict[str, str] = field(default_factory=dict)
    launcher: str | None = None
    profile: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    attach: str | None = None  # a profile or connection file of engines that already run
    late_start: bool = False  # JAX is neither imported nor started before the user's code does so
    for_script: bool = False  # the ranks run one script, and end
    for_tests: bool = False  # they each hold a pytest session

    @property
    def has_engines(self) -> bool:
        """Whether the ranks are ipyparallel's engines. Plain Python processes start in a fraction of the time."""
        return not (self.for_script or self.for_tests)

    @property
    def leaves_jax_to_the_user(self) -> bool:
        """Whether the user's code is the first to import JAX, and so may still configure it."""
        return self.late_start or self.for_script

    @property
    def device_variables(self) -> dict[str, str]:
        """Those that give each rank its number of CPU devices."""
        if self.devices in (None, 1):
            return {}
        return {"JAX_NUM_CPU_DEVICES": str(self.devices)}

    def _has_valid_devices(self) -> bool:
        if self.devices is None:
            return self.leaves_jax_to_the_user
        return isinstance(self.devices, int) and self.devices >= 1

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not 1 <= self.n <= MAX_LIVE_RANKS:
            raise AllranksError(f"The number of ranks must be from 1 to {MAX_LIVE_RANKS}, not {self.n!r}.")
        if not self._has_valid_devices():
            raise AllranksError(f"The number of devices per rank must be 1 or more, not {self.devices!r}.")
        if self.runtime not in RUNTIMES:
            raise AllranksError(f"There is no runtime {self.runtime!r}. Choose {' or '.join(RUNTIMES)}.")
        if self.launcher not in (None, *LAUNCHERS):
            raise AllranksError(f"There is no launcher {self.launcher!r}. Choose one of {', '.join(LAUNCHERS)}.")
        if self.runtime == "mpi" and self.launcher in ("local", "ssh"):
            raise AllranksError(f"MPI ranks cannot start with --launcher {self.launcher}. Use mpi or slurm.")
        for name in self.settings:
            if not re.fullmatch(r"[A-Z]\w*\.\w+", name):
                raise AllranksError(
                    f"{name!r} is no ipyparallel option. Write one as SlurmEngineSetLauncher.queue=debug."
                )
        try:
            encode(self)
        except TypeError as error:
            raise AllranksError(f"Settings must be plain strings, numbers, lists or dicts. {error}.") from None

"""Prepare JAX on an engine that becomes a rank: initialise jax.distributed, and connect the ranks' backends."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

from allranks.arrays import unseen
from allranks.english import counted
from allranks.errors import AllranksError
from allranks.protocol.channel import LOOPBACK, route_to
from allranks.protocol.engine import BecomeRank
from allranks.rank.probes.jax.private import backends, distributed, locations, versions
from allranks.rank.probes.patching import Patches
from allranks.rank.supervised import coordinator
from allranks.verbose import tolerate

# No timer may kill a rank while its user reads a verdict. The agents notice deaths themselves.
NO_TIMER_SECONDS = 14 * 24 * 3600


def place_in_jax_job() -> tuple[int, int] | None:
    """Return the rank and size if jax.distributed is initialised, without importing JAX."""
    if "jax" not in sys.modules:
        return None
    return distributed.process()


def relax_timers() -> None:
    """Switch off XLA's limits on collectives, except those that the user has set."""
    given = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(given):  # XLA takes either flags or the name of a file of them
        given = Path(given).read_text()
    ours = [f"--{flag}={NO_TIMER_SECONDS}" for flag in versions.timeout_flags() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([*ours, given]).strip()


def keep_nccl_on_loopback() -> None:
    """Tell NCCL to use loopback, unless the user has chosen an interface. It would prefer any other."""
    settings = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    with contextlib.suppress(OSError):  # few have that file
        if re.search(rb"^NCCL_SOCKET_IFNAME=", Path(settings).read_bytes(), re.M):
            return
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def unlink_shared_memory() -> None:
    """Remove MPICH's segments, which all ranks have mapped by now. A killed rank would leave them behind."""
    with tolerate("remove MPICH's shared memory", OSError):
        for name in re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.M):
            Path(name).unlink(missing_ok=True)


def hide_the_engine() -> None:
    """Keep the engine's own frames out of compiled programs, since they differ from rank to rank."""
    for package in ("ipykernel", "ipyparallel", "tornado"):
        locations.hide_from_source_locations(os.path.dirname(str(sys.modules[package].__file__)) + os.sep)
    locations.hide_from_source_locations("<string>")  # ipyparallel's call, which spells out a message id


def bind_gloo(patches: Patches, notebook_host: str) -> None:
    """Keep gloo on loopback for a local cluster, and off it where a host's name resolves to loopback."""
    own_address = LOOPBACK
    if notebook_host != LOOPBACK:
        with tolerate("resolve this host's name", OSError):
            own_address = socket.gethostbyname(socket.gethostname())
    if own_address.startswith("127."):
        distributed.bind_gloo(patches, route_to(notebook_host))


def initialize(patches: Patches, request: BecomeRank, *, is_script: bool = False) -> None:
    """Initialise jax.distributed unless that is done, and make the user's own call of it harmless.

    A script starts the backend itself. If it has, its call is too late, and fails as it does without us.
    """
    import jax

    def initialize_again(*args: object, **kwargs: object) -> None:
        if is_script and backends.backend_is_up():
            original(*args, **kwargs)  # the first thing that it does is to raise
        print("jax.distributed is already initialised on these ranks, so this call does nothing.", file=sys.stderr)

    if distributed.process() is None:
        _connect(patches, request)
    original = patches.wrap(jax.distributed, "initialize", initialize_again)


def _connect(patches: Patches, request: BecomeRank) -> None:
    import jax

    if backends.backend_is_up():
        raise AllranksError(
            "JAX has already computed something on this engine, without jax.distributed. "
            "Restart the engines, and attach before they use JAX or after they call jax.distributed.initialize()."
        )
    options: dict[str, Any] = {}
    if _needs_our_certificate(request):
        options |= coordinator.our_certificate(request.key)
    if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = request.gpus
    if request.owned:
        distributed.use_external_coordinator(patches)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=request.coordinator,
        coordinator_bind_address=request.coordinator,
        num_processes=request.size,
        process_id=request.rank,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=NO_TIMER_SECONDS,
        **options,
    )


def _needs_our_certificate(request: BecomeRank) -> bool:
    if request.owned:
        return request.has_our_certificate
    return coordinator.needs_our_certificate(os.environ)  # rank 0 runs the coordinator of attached engines


def start_backend() -> str:
    """Start JAX's backend. Returns a description of this rank's devices."""
    import jax

    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise AllranksError(
            "JAX could not set up this rank's devices. Each rank needs a GPU of its own: start fewer ranks, "
            f"or use the CPU with --env JAX_PLATFORMS=cpu. JAX said: {error}"
        ) from None
    description = counted(len(devices), f"{devices[0].platform.upper()} device")
    if devices[0].platform == "cpu" and not backends.is_cpu_wanted():
        accelerator, _ = backends.unused_accelerator()
        if accelerator:
            return f"{description} (JAX could not start the {accelerator}, and fell back to CPUs)"
    return description


def make_first_contact() -> None:
    """Connect the ranks while all are here. Gloo gives peers a fixed 30 s to come to their first collective."""
    backend = backends.default_backend()
    if backend.platform == "cpu" and backend.device_count() > backend.local_device_count():
        unseen.all_reduce_unseen(backend.devices())

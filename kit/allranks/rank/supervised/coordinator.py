"""The settings on which JAX's coordinator and its clients must agree: mutual TLS, and recoverability."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping

from allranks.errors import AllranksError
from allranks.rank.probes.jax.private import distributed

# The user's variables, by the option of the coordinator that each sets.
_MTLS_FILES = {
    "mtls_cert_file": "JAX_MTLS_CERT_FILE",
    "mtls_key_file": "JAX_MTLS_KEY_FILE",
    "mtls_ca_file": "JAX_MTLS_CA_FILE",
}
_MTLS = _MTLS_FILES | {"mtls_peer_uri_prefix": "JAX_MTLS_PEER_URI_PREFIX"}
_RECOVERABILITY = "JAX_ENABLE_RECOVERABILITY"
VARIABLES = (*_MTLS.values(), _RECOVERABILITY)

_TRUE = ("y", "yes", "t", "true", "on", "1")  # as JAX reads its variables


class Coordinator:
    """JAX's coordinator, outside the ranks. It is set up as rank 0 would set it up with these variables."""

    def __init__(self, address: str, size: int, heartbeat_seconds: int, key: str, variables: Mapping[str, str]) -> None:
        options: dict[str, object] = {"heartbeat_timeout": heartbeat_seconds}
        if distributed.coordinator_takes("recoverable"):  # before that, each client said so itself
            options["recoverable"] = variables.get(_RECOVERABILITY, "").lower() in _TRUE
        self.has_our_certificate = needs_our_certificate(variables)
        if self.has_our_certificate:
            options |= our_certificate(key)
        elif _has_mtls():
            options |= _users_certificate(variables)
        try:
            self._service = distributed.start_coordinator(address, size, options)
        except RuntimeError as error:
            raise AllranksError(f"JAX's coordinator did not start: {error}\nCheck any JAX_MTLS_* variables.") from None


def needs_our_certificate(variables: Mapping[str, str]) -> bool:
    """Whether JAX can use mutual TLS, and these environment variables give it no certificate."""
    has_users_files = any(variables.get(name) for name in _MTLS_FILES.values())
    return _has_mtls() and not has_users_files


def our_certificate(key: str) -> dict[str, str]:
    """Return the options with which a coordinator or a client trusts only those who know the cluster's key."""
    if not _has_mtls():
        raise AllranksError(
            "The JAX that started this cluster uses mutual TLS, which this rank's older JAX lacks. "
            "Install the same JAX on both sides."
        )
    from allranks.protocol.certificates import DOMAIN, certificates  # slow, and MPI's ranks never need it

    files = map(_private_file, certificates(key))
    return dict(zip(_MTLS_FILES, files, strict=True)) | {"mtls_peer_uri_prefix": DOMAIN}


def _users_certificate(variables: Mapping[str, str]) -> dict[str, str]:
    for name in _MTLS_FILES.values():
        path = variables.get(name, "")
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise AllranksError(
                f"{name} must name a file that this host can read, not {path!r}. "
                "Set all three JAX_MTLS_*_FILE variables, or none: the cluster then makes a certificate of its own."
            )
    return {option: variables[name] for option, name in _MTLS.items() if variables.get(name)}


def _has_mtls() -> bool:
    return distributed.coordinator_takes("mtls_cert_file")


def _private_file(content: bytes) -> str:
    """Return the path of a file that is in no folder, so that it goes with this process, however that ends."""
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        return f"/dev/fd/{os.dup(file.fileno())}"

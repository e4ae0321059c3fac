"""A cluster's servers talk only to its own members, and its ranks get settings that keep them alive and local."""

import os
import socket
import ssl
from pathlib import Path

import pytest
from cryptography.fernet import InvalidToken

import allranks
from allranks.protocol import credentials
from allranks.protocol.certificates import DOMAIN, certificates
from allranks.protocol.channel import LOOPBACK, free_port
from allranks.rank.supervised import bootstrap, coordinator
from tests.ranks import JAX_VERSION

needs_mtls = pytest.mark.skipif(JAX_VERSION < [0, 12], reason="this JAX has no mutual TLS")


def write_certificates(folder, key):
    paths = [str(folder / name) for name in ("cert.pem", "key.pem", "ca.pem")]
    for path, content in zip(paths, certificates(key)):
        Path(path).write_bytes(content)
    return paths


def admits(address, files):
    """Whether the coordinator greets a client that has this certificate, or none."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if files:
        context.load_cert_chain(*files[:2])
    host, port = address.split(":")
    try:
        with context.wrap_socket(socket.create_connection((host, int(port)), timeout=30)) as link:
            return bool(link.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def test_only_its_recipient_can_read_a_sealed_key():
    recipient = credentials.Recipient()
    sealed = credentials.seal("the cluster's key", recipient.public_key)
    assert recipient.unseal(sealed) == "the cluster's key"
    with pytest.raises(InvalidToken):
        credentials.Recipient().unseal(sealed)


@pytest.mark.cluster(2)
def test_the_link_to_the_engines_is_encrypted_and_signed(ranks):
    ranks.healthy(
        "from ipyparallel.engine.app import IPEngine\n"
        "assert IPEngine.instance().curve_serverkey and IPEngine.instance().session.key"
    )


@needs_mtls
@pytest.mark.cluster(2)
def test_the_coordinator_admits_only_those_who_know_the_clusters_key(ranks, tmp_path):
    address = ranks.session.ranks.hub.wait_until_ready().controller.coordinator
    assert admits(address, write_certificates(tmp_path, ranks.session.ranks.hub.key))
    assert not admits(address, write_certificates(tmp_path, "another cluster's key"))
    assert not admits(address, None)


@needs_mtls
def test_a_certificates_files_are_private_and_in_no_folder():
    options = coordinator.our_certificate("key")
    paths = [path for option, path in options.items() if option.endswith("_file")]
    assert [(os.stat(path).st_mode & 0o777, os.stat(path).st_nlink) for path in paths] == [(0o600, 0)] * 3
    for path in paths:
        os.close(int(Path(path).name))


@needs_mtls
@pytest.mark.exhaustive
def test_a_users_own_certificate_serves_the_coordinator_too(tmp_path):
    files, port = write_certificates(tmp_path, "the site's key"), free_port(LOOPBACK)
    env = dict(zip(coordinator.VARIABLES, [*files, DOMAIN])) | {"JAX_COORDINATOR_PORT": str(port)}
    with allranks.Cluster(1, env=env) as cluster:
        assert cluster.run("import jax; jax.devices()").cause == "none"
        assert admits(f"{LOOPBACK}:{port}", files)


@needs_mtls
def test_half_a_certificate_gets_a_clear_message():
    with pytest.raises(allranks.AllranksError, match="JAX_MTLS_KEY_FILE must name a file that this host can read"):
        coordinator.Coordinator(f"{LOOPBACK}:0", 1, 100, "key", {"JAX_MTLS_CERT_FILE": __file__})


@pytest.mark.skipif(JAX_VERSION < [0, 10], reason="the clients of this JAX say so themselves")
@pytest.mark.parametrize(("value", "expected"), [("True", True), ("0", False)])
def test_the_coordinator_is_recoverable_if_the_ranks_are(monkeypatch, value, expected):
    given = {}
    monkeypatch.setattr(coordinator.distributed, "start_coordinator", lambda _, __, options: given.update(options))
    coordinator.Coordinator(f"{LOOPBACK}:0", 1, 100, "key", {"JAX_ENABLE_RECOVERABILITY": value})
    assert given["recoverable"] is expected


@pytest.mark.cluster(2)
def test_local_ranks_keep_nccl_on_loopback_and_outlast_the_gpu_timers(ranks):
    ranks.healthy(
        f"assert os.environ['NCCL_SOCKET_IFNAME'] == {os.environ.get('NCCL_SOCKET_IFNAME', 'lo')!r}\n"
        "assert '--xla_gpu_executable_terminate_timeout=1209600' in os.environ['XLA_FLAGS']\n"
        "assert '--xla_gpu_first_collective_call_terminate_timeout_seconds=1209600' in os.environ['XLA_FLAGS']"
    )


@pytest.mark.parametrize(
    ("variable", "file", "expected"),
    [(None, "NCCL_DEBUG=WARN\n", "lo"), ("ib0", "", "ib0"), (None, "NCCL_SOCKET_IFNAME=ib0\n", None)],
)
def test_a_users_own_interface_for_nccl_wins(monkeypatch, tmp_path, variable, file, expected):
    (tmp_path / ".nccl.conf").write_text(file)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)} | ({"NCCL_SOCKET_IFNAME": variable} if variable else {}))
    bootstrap.keep_nccl_on_loopback()
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected


def test_xla_flags_may_name_a_file(monkeypatch, tmp_path):
    (tmp_path / "flags").write_text("--xla_gpu_executable_terminate_timeout=77\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    bootstrap.relax_timers()
    flags = os.environ["XLA_FLAGS"].split()
    assert [flag for flag in flags if "executable" in flag or not flag.startswith("--")] == [
        "--xla_gpu_executable_terminate_timeout=77"
    ]

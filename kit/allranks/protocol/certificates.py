"""Derive a cluster's certificates from its key."""

from __future__ import annotations

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from allranks.protocol.credentials import derive

DOMAIN = "allranks://cluster/"  # begins the identity in each certificate, since ranks know a host by any name


def certificates(cluster_key: str) -> tuple[bytes, bytes, bytes]:
    """Return a new certificate, its private key, and the certificate of the cluster's authority, each as PEM.

    The authority's key follows from the cluster's, so each process makes its own files and none has to travel.
    """
    number = int.from_bytes(derive(cluster_key.encode(), "authority")[:31]) + 1  # below the order of the curve
    authority_key = ec.derive_private_key(number, ec.SECP256R1())
    own_key = ec.generate_private_key(ec.SECP256R1())
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    is_member = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{DOMAIN}member")])
    return (
        _certificate("member", own_key, is_member, authority_key),
        own_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        _certificate("authority", authority_key, is_authority, authority_key),
    )


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, role: x509.ExtensionType, authority_key: ec.EllipticCurvePrivateKey
) -> bytes:
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN=allranks {name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=allranks authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .add_extension(role, critical=True)
        # Hosts' clocks need not agree, and the certificate is worth nothing once its cluster has ended.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
    )
    return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

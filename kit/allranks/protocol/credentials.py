"""Bring a cluster's key to a rank unseen, and derive the cluster's certificates from it."""

from __future__ import annotations

import base64
import datetime
import hmac

from cryptography import x509
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

DOMAIN = "allranks://cluster/"  # begins the identity in each certificate, since ranks know a host by any name


class Recipient:
    """A rank's side: it hands out `public_key`, and alone can read what is sealed for that.

    The link that carries the cluster's key may be a user's own controller, which need not encrypt.
    """

    def __init__(self) -> None:
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw().hex()

    def unseal(self, sealed: str) -> str:
        sender, token = sealed.split(":")
        return self._cipher(sender).decrypt(token).decode()

    def _cipher(self, peer: str) -> Fernet:
        shared = self._private_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer)))
        return Fernet(base64.urlsafe_b64encode(_derive(shared, "seal")))


def seal(secret: str, public_key: str) -> str:
    """Encrypt a secret for the `Recipient` with this key."""
    sender = Recipient()
    token = sender._cipher(public_key).encrypt(secret.encode())
    return f"{sender.public_key}:{token.decode()}"


def certificates(cluster_key: str) -> tuple[bytes, bytes, bytes]:
    """Return a new certificate, its private key, and the certificate of the cluster's authority, each as PEM.

    The authority's key follows from the cluster's, so each process makes its own files and none has to travel.
    """
    number = int.from_bytes(_derive(cluster_key.encode(), "authority")[:31]) + 1  # below the order of the curve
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


def _derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, f"allranks {purpose}".encode(), "sha256")

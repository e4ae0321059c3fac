"""Bring a cluster's key to a rank unseen."""

from __future__ import annotations

import base64
import hmac

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey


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
        return Fernet(base64.urlsafe_b64encode(derive(shared, "seal")))


def seal(secret: str, public_key: str) -> str:
    """Encrypt a secret for the `Recipient` with this key."""
    sender = Recipient()
    token = sender._cipher(public_key).encrypt(secret.encode())
    return f"{sender.public_key}:{token.decode()}"


def derive(secret: bytes, purpose: str) -> bytes:
    """Return a key for one purpose, which tells nothing of the secret."""
    return hmac.digest(secret, f"allranks {purpose}".encode(), "sha256")

"""Mutual TLS between the members of a pool, with nothing to set up.

Each member derives the same certificate authority from the pool's secret, and signs a fresh key of its own with it.
So a certificate proves exactly that its holder knows the secret.
"""

import functools
import hashlib
from datetime import UTC, datetime

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from specpool.client.connection import WORKER_OPTIONS, bearer

_AUTHORITY, _MEMBER = "specpool-authority", "specpool-member"
# A certificate lasts as long as the secret does, so no member's clock matters.
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_PEM = serialization.Encoding.PEM

OPTIONS = (*WORKER_OPTIONS, ("grpc.ssl_target_name_override", _MEMBER), ("grpc.max_receive_message_length", -1))


class PoolCredentials:
    def __init__(self, secret: str) -> None:
        self.metadata = bearer(secret)
        # Anyone who connects sees a signature, so guessing a weak secret from it is made costly.
        seed = hashlib.scrypt(secret.encode(), salt=_AUTHORITY.encode(), n=1 << 14, r=8, p=1, dklen=31)
        authority, own = (
            ec.derive_private_key(int.from_bytes(seed), ec.SECP256R1()),
            ec.generate_private_key(ec.SECP256R1()),
        )
        self.root = _certificate(_AUTHORITY, authority, authority, x509.BasicConstraints(ca=True, path_length=0))
        chain = _certificate(_MEMBER, own, authority, x509.SubjectAlternativeName([x509.DNSName(_MEMBER)]))
        self.own = own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()), chain

    @functools.cached_property
    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.root, *self.own)

    @property
    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([self.own], self.root, require_client_auth=True)

    def channel(self, address: str, options: tuple[tuple[str, int], ...] = ()) -> grpc.aio.Channel:
        """To a member's stream address. Calls on it need `metadata`."""
        return grpc.aio.secure_channel(address, self.for_client, (*OPTIONS, *options))


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
) -> bytes:
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (_AUTHORITY, name))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *_VALID)
    return builder.add_extension(extension, critical=False).sign(authority, hashes.SHA256()).public_bytes(_PEM)

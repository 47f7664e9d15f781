"""A gateway's certificate, for both protocols. New connections get a renewed one without a restart."""

import logging
import ssl
from pathlib import Path

import grpc

from specpool.errors import StartupError

logger = logging.getLogger(__name__)


class Tls:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._paths = key, certificate
        self._tried: tuple[bytes, bytes] | None = None
        self._renewed: grpc.ServerCertificateConfiguration | None = None
        self._load()
        # A context keeps one certificate for each type of key, so a renewal takes a new context.
        self.for_http = self._context
        self.for_http.sni_callback = lambda connection, name, _: setattr(connection, "context", self._context)
        assert self._renewed
        self.for_grpc: grpc.ServerCredentials = grpc.dynamic_ssl_server_credentials(self._renewed, self._take_renewed)

    def refresh(self) -> None:
        try:
            self._load()
        except StartupError as error:
            logger.error("keeping the last good certificate: %s", error)

    def _load(self) -> None:
        key, certificate = self._paths
        try:
            if (pair := (key.read_bytes(), certificate.read_bytes())) == self._tried:
                return
            self._tried = pair
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise StartupError(f"cannot use {certificate} with the unencrypted PEM key {key}: {error}") from error
        self._context, self._renewed = context, grpc.ssl_server_certificate_configuration([pair])

    def _take_renewed(self) -> grpc.ServerCertificateConfiguration | None:
        renewed, self._renewed = self._renewed, None
        return renewed

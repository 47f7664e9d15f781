"""Who may call a gateway: API keys, each of which is a tenant's."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specpool.errors import AuthenticationError, StartupError
from specpool.host.secret import checked_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tenant:
    name: str = ""  # for logs
    id: str = ""  # the same on every gateway


_POOL = Tenant("pool", "pool")  # for the operator and for checks


class Keys:
    """With neither keys nor a folder, anyone may call, and all are one tenant."""

    def __init__(self, keys: Sequence[str], folder: Path | None, pool_secret: str | None) -> None:
        """`folder` has a file for each tenant, with a key on each line, as a mounted Kubernetes Secret has."""
        self._folder = folder
        self._fixed = {
            _digest(checked_key(key, "an API key")): Tenant(f"key-{number}", f"key:{_digest(key).hex()}")
            for number, key in enumerate(keys, 1)
        }
        self._is_open = not (keys or folder)
        self._pool = {_digest(pool_secret): _POOL} if pool_secret else {}
        self._tenants = self._read()
        self._complaint = ""
        if not (self._is_open or self._tenants):
            raise StartupError(f"{folder} has no API key")

    @property
    def has_several_tenants(self) -> bool:
        return len(set(self._tenants.values())) > 1

    def tenant_of(self, authorization: str | None) -> Tenant:
        """Keys are looked up by their hashes, so the time taken says nothing about them."""
        if self._is_open:
            return Tenant()
        scheme, _, key = (authorization or "").strip().partition(" ")
        digest = _digest(key.strip())
        if scheme.lower() == "bearer" and (tenant := self._tenants.get(digest) or self._pool.get(digest)):
            return tenant
        raise AuthenticationError("the API key is wrong" if key else "an API key is needed: Authorization: Bearer KEY")

    def refresh(self) -> None:
        try:
            self._tenants, self._complaint = self._read(), ""
        except StartupError as error:
            if self._complaint != str(error):
                logger.error("keeping the last good API keys: %s", error)
            self._complaint = str(error)

    def _read(self) -> dict[bytes, Tenant]:
        tenants = dict(self._fixed)
        try:
            for path in sorted(self._folder.iterdir()) if self._folder else ():
                if path.is_file() and not path.name.startswith("."):
                    tenant = Tenant(path.name, f"file:{path.name}")
                    for key in filter(None, map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())):
                        if tenants.setdefault(_digest(checked_key(key, f"a key in {path}")), tenant) != tenant:
                            raise StartupError(f"{path} has a key that another tenant has too")
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from error
        return tenants


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()

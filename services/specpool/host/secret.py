"""The pool's own credential, which workers ask of each other and of any direct caller."""

import contextlib
import hmac
import ipaddress
import os
import secrets
import tempfile
from pathlib import Path

from specpool.errors import StartupError
from specpool.host.cache import cache_folder

VARIABLE = "SPECPOOL_POOL_SECRET"


def given_secret() -> str | None:
    secret = os.environ.get(VARIABLE, "").strip()
    return checked_key(secret, VARIABLE) if secret else None


def pool_secret() -> str:
    """Unless one is given, this user's processes on this machine share one, in a file that only they can read."""
    if secret := given_secret():
        return secret
    path = cache_folder("private") / f"pool-secret-{os.getuid()}"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
                file.write(secrets.token_urlsafe(32))
                file.flush()
                path.hardlink_to(Path(file.name))  # of several that start together, one wins
        return checked_key(path.read_text().strip(), str(path))
    except OSError as error:
        raise StartupError(f"cannot keep a secret in {path} ({error.strerror}); set {VARIABLE}") from error


def caller_key() -> str | None:
    """An API key for the pool's own callers, if the secret is given. Whoever overhears it cannot get the secret."""
    return key_from(secret) if (secret := given_secret()) else None


def key_from(secret: str) -> str:
    return hmac.new(secret.encode(), b"the pool's own API key", "sha256").hexdigest()


def checked_key(key: str, source: str) -> str:
    if not (key and key.isascii() and key.isprintable()) or " " in key:
        raise StartupError(f"{source} must be printable ASCII without spaces, as it goes into a header")
    return key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

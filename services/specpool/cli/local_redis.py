"""A private Redis for `specpool serve`."""

import asyncio
import logging
import re
import shutil
import subprocess
from pathlib import Path

from specpool.errors import StartupError
from specpool.host.cache import cache_folder, locked

logger = logging.getLogger(__name__)

_FETCH_TIMEOUT_S = 600


def find_server() -> str:
    """Redis 7 or later, or Valkey, from PATH; else conda-forge's Valkey, fetched once."""
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            if _major_version(path) >= 7:
                return path
            logger.warning("%s is older than 7.0, so it is not used", path)
    return str(fetch_valkey())


def fetch_valkey() -> Path:
    folder = cache_folder("valkey")
    program, complete = folder / "env/bin/valkey-server", folder / "complete"
    with locked(folder / "lock", 2 * _FETCH_TIMEOUT_S):  # which outlasts another process's fetch
        if not (complete.exists() and program.exists()):
            logger.info("fetching Valkey, a Redis server, from conda-forge into %s", folder)
            try:
                asyncio.run(asyncio.wait_for(_fetch(folder), _FETCH_TIMEOUT_S))
            except Exception as error:  # rattler's errors share no base class
                raise StartupError(f"cannot fetch Valkey ({error}); install Redis, or pass --redis-url") from error
            complete.touch()
    return program


def private_server(program: str, folder: Path) -> tuple[list[str], str]:
    """The command and the URL of a server that has no TCP port and saves nothing."""
    socket = folder / "redis.sock"
    settings = {"port": "0", "unixsocket": socket, "unixsocketperm": "700", "dir": folder, "save": ""}
    settings["logfile"] = folder / "redis.log"
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    return [program, *flags], socket.as_uri().replace("file:", "unix:", 1)


def _major_version(program: str) -> int:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    match = re.search(r"v=(\d+)", banner)
    return int(match[1]) if match else 0


async def _fetch(folder: Path) -> None:
    import rattler  # large, and needed only this once

    shutil.rmtree(folder / "env", ignore_errors=True)
    records = await rattler.solve(
        ["conda-forge"],
        ["valkey-server>=8"],
        gateway=rattler.Gateway(cache_dir=folder / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=folder / "env", cache_dir=folder / "packages", show_progress=False)

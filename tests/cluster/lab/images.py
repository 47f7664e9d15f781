"""Builds the images as archives, from nothing but Debian's packages and the project's Dockerfile."""

import os
import shutil
import subprocess
from pathlib import Path

from specpool.host.cache import cache_folder
from support.programs import run

ROOT = Path(__file__).parents[3]
IMAGE, PAUSE, _BASE = "localhost/specpool:test", "localhost/specpool-pause:test", "localhost/specpool-base:bookworm"


def build(folder):
    """Returns the archives."""
    if not _exists(PAUSE):
        _from_scratch(PAUSE, Path(shutil.which("catatonit")).resolve(), "/pause", "--entrypoint", '["/pause", "-P"]')
    if not _exists(_BASE):
        files = cache_folder("cluster") / "bookworm.tar"
        run("mmdebstrap", "--quiet", "--mode=root", "--variant=apt", "bookworm", files)
        _from_scratch(_BASE, files, "/", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        files.unlink()
    pause, image = folder / "pause.tar", folder / "specpool.tar"
    run("buildah", "push", "--quiet", PAUSE, f"docker-archive:{pause}:{PAUSE}")
    flags = ["--pull-never", "--isolation=chroot", f"--tag=docker-archive:{image}:{IMAGE}", *_pip_settings()]
    run("buildah", "build", *flags, f"--build-arg=BASE={_BASE}", "--build-arg=DEVICE=cpu", ROOT)
    return [pause, image]


def _exists(image):
    return subprocess.run(["buildah", "inspect", "--type=image", image], capture_output=True).returncode == 0


def _from_scratch(image, source, destination, *settings):
    container = run("buildah", "from", "scratch")
    run("buildah", "add", "--quiet", container, source, destination)
    run("buildah", "config", *settings, container)
    run("buildah", "commit", "--quiet", "--rm", container, image)


def _pip_settings():
    """The build finds packages as this machine's pip does."""
    for name in ("PIP_CERT", "PIP_FIND_LINKS", "PIP_INDEX_URL", "TORCH_INDEX"):
        if value := os.environ.get(name):
            if Path(value).exists():
                yield f"--volume={value}:/run/{name}:ro"
                value = f"/run/{name}"
            yield f"--build-arg={name}={value}"

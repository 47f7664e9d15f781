"""What the cluster needs: Kubernetes and Helm from conda-forge, and the rest from Debian."""

import os
import shutil

from support.programs import run

CLIENTS = ("kubernetes-client=1.34.3", "kubernetes-helm=4.2.0")
SERVERS = ("kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "etcd=3.4.16", "coredns=1.8.4")
# By a file that each installs.
_DEBIAN = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "nft": "nftables",
    "openssl": "openssl",
    "runc": "runc",
    "sysctl": "procps",
    "/usr/lib/cni/bridge": "containernetworking-plugins",
}


def debian():
    if missing := [package for program, package in _DEBIAN.items() if not shutil.which(program)]:
        if not shutil.which("apt-get"):
            raise RuntimeError(f"the cluster needs these Debian packages, or their like: {' '.join(missing)}")
        run("apt-get", "update", "-qq")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing, env=environment)


def promtool(folder):
    """Unpacked rather than installed: before Debian 13 it comes with the server, which would start."""
    if found := shutil.which("promtool"):
        return found
    run("apt-get", "update", "-qq")
    package = "promtool" if run("apt-cache", "search", "--names-only", "^promtool$") else "prometheus"
    run("apt-get", "download", package, cwd=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)
    return folder / "usr/bin/promtool"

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


def debian(packages=_DEBIAN):
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        if not shutil.which("apt-get"):
            raise RuntimeError(f"the cluster needs these Debian packages, or their like: {' '.join(missing)}")
        run("apt-get", "update", "-qq")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing, env=environment)

"""Addresses to listen on."""

import contextlib
import ipaddress
import random
import socket
from collections import deque

from specpool.errors import StartupError

_promised = deque[int](maxlen=1024)  # these still look free until their processes have started


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """A name by which this machine reaches a server that listens on `host`."""
    return "127.0.0.1" if _is_wildcard(host) else host  # even for "::", since a machine may have no ::1


def advertised_host(host: str) -> str:
    """The address by which other machines reach a server that listens on `host`. A pod's name may not resolve there."""
    if not _is_wildcard(host):
        return host
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, socket.AF_UNSPEC if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot find this machine's address ({error}); set --advertise-host") from error
    # A link-local address means nothing without the name of an interface, so any other comes first.
    return min((str(each[4][0]) for each in found), key=lambda address: ipaddress.ip_address(address).is_link_local)


def free_port() -> int:
    """A port for a process that is yet to start. It lies below the system's own range, so no client takes it."""
    for port in random.SystemRandom().sample(range(10_000, 32_768), 100):
        with contextlib.suppress(OSError):
            if port not in _promised:
                _reserve(port)
                _promised.append(port)
                return port
    raise StartupError("cannot find a free port")


def _reserve(port: int) -> None:
    """Leaves it in TIME_WAIT for about a minute. This then fails in any process, but a server can still listen."""
    with socket.socket() as probe:  # without SO_REUSEADDR, or a port in TIME_WAIT would pass
        probe.bind(address := ("127.0.0.1", port))
    # A server must share an option with this socket, and some set only SO_REUSEPORT. gVisor reads them as it binds.
    with socket.create_server(address, reuse_port=True) as listener, socket.create_connection(address):
        listener.settimeout(1)  # a process that has probed it at the same moment may have got the connection
        listener.accept()[0].close()  # the end that closes first is the one that waits


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Also serves to find a busy port before minutes go into loading models. As in gRPC, "::" takes IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    takes_both = family == socket.AF_INET6 and _is_wildcard(host) and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=takes_both)
    except OSError as error:
        cause = (error.strerror or str(error)).split(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}; change {flag} or --host") from error


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False

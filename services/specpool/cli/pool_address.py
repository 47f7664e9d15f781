"""From the pool's flags, and the variables that hold its passwords, to its address."""

import os
from argparse import Namespace

from specpool.cluster.address import PoolAddress

PASSWORDS = ("SPECPOOL_REDIS_PASSWORD", "SPECPOOL_SENTINEL_PASSWORD")


def pool_address(args: Namespace) -> PoolAddress:
    """Without a URL, as before `serve` has started its own Redis, this still checks the pool's name."""
    password, sentinel_password = (os.environ.get(name) or None for name in PASSWORDS)
    service = getattr(args, "service", None)  # `serve` has no such flag
    address = PoolAddress(args.redis_url or "unix:///", args.pool, password, sentinel_password, service)
    address.check_options()
    return address

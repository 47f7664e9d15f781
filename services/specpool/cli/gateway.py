"""`specpool gateway`."""

import asyncio
from argparse import Namespace

from specpool.gateway.service import GatewaySettings, serve_gateway
from specpool.models.checkpoint import open_checkpoint
from specpool.pool.scripts import PoolAddress


def gateway(args: Namespace) -> None:
    settings = GatewaySettings(
        pool=PoolAddress(args.redis_url, args.pool),
        host=args.host,
        http_port=args.http_port,
        grpc_port=args.grpc_port,
        max_requests=args.max_requests,
        outage_s=args.outage_timeout,
        awaited={"target": args.wait_for_targets, "draft": args.wait_for_drafts},
    )
    asyncio.run(serve_gateway(open_checkpoint(args.model, args.served_model_name), settings))

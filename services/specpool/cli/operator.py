"""`specpool operator`."""

from argparse import Namespace

from specpool.errors import StartupError
from specpool.telemetry.endpoint import Endpoint
from specpool.telemetry.tracing import tracing
from specpool_operator.kube import Kube
from specpool_operator.service import Operator, OperatorSettings


def operator(args: Namespace) -> None:
    if args.lease < 2 * args.interval:
        raise StartupError(f"--lease must be at least twice --interval, so {2 * args.interval:g} or more")
    settings = OperatorSettings(args.deployment, args.interval, args.lease)
    with tracing("operator") as tracer:
        Operator(Kube(args.namespace), settings, tracer).run(Endpoint(args.host, args.metrics_port))

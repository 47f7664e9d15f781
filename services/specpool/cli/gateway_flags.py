"""The flags that `specpool gateway` and `specpool serve` share."""

from argparse import ArgumentParser

from specpool.cli import values


def gateway_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the API").add_argument
    add("--http-port", type=values.port, default=8000, metavar="PORT", help="default 8000")
    add("--grpc-port", type=values.port, default=50051, metavar="PORT", help="default 50051")
    add("--chat-template", type=values.path, metavar="FILE", help="in place of the model's")
    add("--tool-format", choices=("auto", "hermes", "llama3"), default="auto", help="auto: as the template has it")
    add("--reasoning", choices=("on", "off"), default="on", help="return <think> text apart from the answer")
    add("--generation-defaults", choices=("on", "off"), default="on", help="apply the model's generation_config.json")

    add = parser.add_argument_group("limits").add_argument
    add(
        "--max-requests",
        type=values.whole_number(1),
        default=4096,
        metavar="N",
        help="running or queued (default 4096)",
    )
    add("--outage-timeout", type=values.seconds, default=120.0, metavar="SECONDS", help="without Redis or a target")
    add(
        "--reader-timeout",
        type=values.seconds,
        default=300.0,
        metavar="SECONDS",
        help="for a client that stops reading",
    )

    add = parser.add_argument_group("access").add_argument
    summary = "each is a tenant; SPECPOOL_API_KEYS keeps them out of the process list"
    add("--api-key", action="extend", nargs="+", default=[], metavar="KEY", help=summary)
    add(
        "--api-key-dir",
        type=values.path,
        metavar="FOLDER",
        help="a file for each tenant, with a key on each line; read again every second",
    )
    add("--urgent-tenant", action="append", default=[], metavar="NAME", help="may send a priority below 0")
    add("--tls-cert", type=values.path, metavar="FILE", help="PEM, for HTTP and gRPC; a renewed one is picked up")
    add("--tls-key", type=values.path, metavar="FILE", help="PEM, without a password")

"""`specpool gateway`."""

import gc
import json
import logging
import os
from argparse import Namespace
from pathlib import Path

import uvloop

from specpool.cli.pool_address import pool_address
from specpool.errors import StartupError
from specpool.gateway.access import Keys
from specpool.gateway.admission import Admission
from specpool.gateway.chat.template import ChatSettings
from specpool.gateway.defaults import Defaults
from specpool.gateway.frontend import Terms
from specpool.gateway.http.origins import Origins
from specpool.gateway.offload import Offload
from specpool.gateway.overrides import SeededDefaults, with_sampling
from specpool.gateway.service import GatewaySettings, serve_gateway
from specpool.gateway.tls import Tls
from specpool.host.ports import advertised_host
from specpool.host.resources import allow_many_files
from specpool.host.secret import checked_key, given_secret, is_loopback, pool_secret
from specpool.models.checkpoint import Checkpoint, hub_digests, open_checkpoint
from specpool.models.emulated import is_emulated
from specpool.models.fingerprint import ExpectedModel, Fingerprint
from specpool.telemetry.tracing import tracing

logger = logging.getLogger(__name__)

KEYS_VARIABLE, KEY_VARIABLE = "SPECPOOL_API_KEYS", "SPECPOOL_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
_YOUNG_OBJECTS = 20_000  # between collections. At the default, 700, each round of a few hundred streams starts several


def gateway(args: Namespace) -> None:
    keys, tls, chat = read_files(args)
    pool, checkpoint = pool_address(args), open_checkpoint(args.model, args.served_model_name)
    # Every emulated device has the same stand-in for a model, and its text means nothing under any name.
    default_name = None if args.served_model_name or is_emulated(args.model) else checkpoint.name
    settings = GatewaySettings(
        pool=pool,
        secret=pool_secret(),
        model=ExpectedModel(args.model, Fingerprint.of(checkpoint, hub_digests(args.model, checkpoint)), default_name),
        host=args.host,
        http_port=args.http_port,
        grpc_port=args.grpc_port,
        stream_port=args.stream_port,
        advertised_host=args.advertise_host or (advertised_host(args.host) if args.service else ""),
        terms=Terms(
            args.max_requests, args.reader_timeout, frozenset(args.urgent_tenant), frozenset(args.opt_out_tenant)
        ),
        keys=keys,
        origins=Origins(args.allowed_origins, args.allowed_hosts, args.host, needs_key=not keys.is_open),
        tls=tls,
        outage_s=args.outage_timeout,
        awaited={} if args.ready_without_targets else {"target": args.wait_for_targets, "draft": args.wait_for_drafts},
        metrics_port=args.metrics_port,
        connection_age_s=args.connection_age,
        sse_keep_alive_s=args.sse_keep_alive_interval,
        drain_delay_s=args.drain_delay,
        drain_timeout_s=args.drain_timeout,
        stall_timeout_s=args.stall_timeout,
    )
    if keys.is_open and not is_loopback(args.host):
        logger.warning("anyone who can reach %s may use this pool (--allow-anonymous)", args.host)
    defaults, shares_prefixes = defaults_of(args, checkpoint), args.prefix_caching == "on"
    admission = Admission(checkpoint, chat, defaults, aliases=args.model_alias, shares_prefixes=shares_prefixes)
    allow_many_files()
    gc.freeze()  # a full collection over transformers' objects would stall every stream
    gc.set_threshold(_YOUNG_OBJECTS)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # every call has one text, and threads survive no fork
    with Offload(admission) as offload, tracing("gateway") as tracer:
        uvloop.run(serve_gateway(offload, settings, tracer))


def defaults_of(args: Namespace, checkpoint: Checkpoint) -> Defaults:
    defaults = Defaults.of(checkpoint) if args.generation_defaults == "on" else Defaults()
    if args.sampling_defaults:
        defaults = with_sampling(defaults, json.loads(args.sampling_defaults), checkpoint.vocab_size)
    return defaults if args.seed is None else SeededDefaults(defaults.params, seed=args.seed)


def given_keys(args: Namespace) -> list[str]:
    """The clients' variable and vLLM's count only where nothing else gives a key, or they would keep a revoked one."""
    keys = [*args.api_key, *os.environ.get(KEYS_VARIABLE, "").split()]
    for variable in () if keys or args.api_key_dir else (KEY_VARIABLE, VLLM_KEY_VARIABLE):
        if key := os.environ.get(variable, "").strip():
            return [checked_key(key, variable)]
    return keys


def read_files(args: Namespace) -> tuple[Keys, Tls | None, ChatSettings]:
    if bool(args.tls_cert) != bool(args.tls_key):
        raise StartupError("--tls-cert and --tls-key go together")
    keys = Keys(given_keys(args), None if args.api_key_dir is None else Path(args.api_key_dir), given_secret())
    if args.allow_anonymous and not keys.is_open:
        variables = f"{KEYS_VARIABLE}, {KEY_VARIABLE} or {VLLM_KEY_VARIABLE}"
        raise StartupError(f"--allow-anonymous cannot go with --api-key, --api-key-dir, {variables}")
    if keys.is_open and not (is_loopback(args.host) or args.allow_anonymous):
        raise StartupError(
            f"to listen on {args.host or 'every address'}, give an API key with --api-key, --api-key-dir or "
            f"{KEY_VARIABLE}; or let in anyone who can reach it with --allow-anonymous"
        )
    template = _template(args.chat_template) if args.chat_template else None
    chat = ChatSettings(template, None if args.tool_format == "auto" else args.tool_format, args.reasoning == "on")
    return (keys, Tls(Path(args.tls_cert), Path(args.tls_key)) if args.tls_cert else None, chat)


def _template(given: str) -> str:
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and "{{" in given:  # as in vLLM, it may be the template itself
            return given
        raise StartupError(f"cannot read --chat-template: {error}") from error

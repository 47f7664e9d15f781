"""Every command's flags. Imports nothing heavy, so that --help is quick and the SDK alone can run it."""

import os
from argparse import REMAINDER, ArgumentParser
from importlib.metadata import version

from specpool.cli import speculative_config, values
from specpool.cli.advise_flags import advise_flags, draft_quantization_flag
from specpool.cli.bench_flags import bench_flags, credential_flags, force_flag
from specpool.cli.command_parser import CommandParser, take_vllm_flags
from specpool.cli.gateway_flags import gateway_flags
from specpool.cli.learning_flags import learning_flags
from specpool.cli.run_batch_flags import run_batch_flags
from specpool.cli.simulate_flags import draft_limit_flags, simulate_flags
from specpool.cli.train_draft_flags import train_draft_flags
from specpool.client.connection import DEFAULT_ADDRESS
from specpool.limits import DECODINGS, MAX_SPECULATION, QUANTIZATIONS
from specpool.perf.batch_limits import batch_limits
from specpool.spec_decode.speculation import SpeculativeConfig

# Fields of SpeculativeConfig.
TECHNIQUES = {
    "confidence": "cut each draft by the draft model's calibrated confidence",
    "lookup": "propose n-grams from the request's own text and from earlier answers",
    "trees": "also check second choices where a pass has room",
    "draft_ahead": "let an idle draft worker carry on while the target verifies",
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="specpool", description="Many-for-many speculative decoding.")
    parser.add_argument("--version", action="version", version=f"specpool {version('specpool')}")
    parser.set_defaults(log_format="text", log_level="info")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=CommandParser)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _serve(serve := command("serve", "Run a whole pool on this machine."))
    serve.usage = "%(prog)s MODEL [flags]"
    serve.epilog = "It also takes the flags of `vllm serve`, and --config FILE with any flags in YAML."
    _generate(command("generate", "Continue a prompt."))
    _chat(command("chat", "Answer one message, or hold a conversation."))
    run_batch_flags(command("run-batch", "Answer a file of requests in OpenAI's batch format."), _serve)
    _status(command("status", "List a pool's workers."))
    _check(command("check", "Check that a pool generates text, and that KV moves between its targets."))
    bench_flags(command("bench", "Drive a deployment, and report its speed and latency."))
    simulate_flags(command("simulate", "Simulate a pool from a profile of its devices."))
    _engine_flags(advise_flags(command("advise", "Say whether drafts pay, and how many of each to run.")), "target")
    _profile(command("profile", "Measure this device's cost model, and write it to a file."))
    train_draft_flags(command("train-draft", "Distil a draft model, or train a head, on a target's answers."))
    _download(command("download", "Fetch models into the cache, so that later starts need not."))
    _gateway(command("gateway", "Run one gateway."))
    _draft(command("draft", "Run one draft worker."))
    _target(command("target", "Run one target worker."))
    _dry_run(command("dry-run", "Check a gateway's or a worker's flags and models, without starting it."))
    _operator(command("operator", "Run the Kubernetes operator."))
    return parser


def _serve(parser: ArgumentParser) -> None:
    add = parser.add_argument
    take_vllm_flags(parser)
    add("--target", metavar="MODEL", help=f"{values.MODEL_HELP}, or emulated:PROFILE; or MODEL alone")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a Hugging Face name, as in NAME@REVISION")
    _draft_form_flags(parser)
    _drafts_flags(parser, "to draft with")
    add("--targets", type=values.count, default=1, metavar="N", help="target workers (default 1)")
    summary = "separate workers for each --draft (default 1, which runs inside a lone target whose device it shares)"
    add("--drafts", type=values.whole_number(0), metavar="M", help=summary)
    _speculation_flags(parser)
    _name_flag(parser)
    _lora_flag(parser)
    _engine_flags(parser, "target")
    draft_limit_flags(add)
    _transfer_flag(parser)
    learning_flags(parser, has_target=True)
    gateway_flags(parser)
    _stall_flag(parser, "how long a child may stand still, or answer nothing, before it is restarted")
    _pool_flags(parser, redis_help="a Redis to use (default: start a private one)", needs_redis=False)


def _profile(parser: ArgumentParser) -> None:
    parser.add_argument("--target", required=True, metavar="MODEL", help=values.MODEL_HELP)
    _draft_form_flags(parser)
    parser.add_argument("--draft", metavar="MODEL", help="a smaller model with the same tokenizer")
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="JSON, for emulated:FILE")
    force_flag(parser.add_argument)
    _engine_flags(parser, "target")


def _download(parser: ArgumentParser) -> None:
    summary = "a model or a head, as for --model. A folder needs no download, and is passed over"
    parser.add_argument("models", nargs="+", type=values.path, metavar="MODEL", help=summary)
    _log_flags(parser)


def _draft_form_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--draft-device", type=values.device, metavar="auto|cpu|cuda[:N]", help="default: as --device")
    draft_quantization_flag(add)


def _drafts_flags(parser: ArgumentParser, purpose: str) -> None:
    add = parser.add_argument
    summary = f"a smaller model, a head, mtp or self, {purpose}. If repeated, auto picks among them"
    add("--draft", action="append", metavar="MODEL", help=summary)
    _vocabulary_flag(parser, "--draft-vocabulary")
    add("--speculative-config", type=speculative_config.parse, metavar="JSON", help="as in vLLM, in place of --draft")


def _vocabulary_flag(parser: ArgumentParser, name: str) -> None:
    summary = "a draft proposes only the first N token ids, or those that a JSON or .pt file lists, and added tokens"
    parser.add_argument(name, type=values.vocabulary, metavar="N|FILE", help=summary)


def _draft(parser: ArgumentParser) -> None:
    _worker_flags(parser, "draft")
    summary = "the targets' model, which a head, mtp, self and a model with another tokenizer need"
    parser.add_argument("--target", metavar="MODEL", help=summary)
    _vocabulary_flag(parser, "--vocabulary")


def _gateway(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--target", required=True, help="the target model, for its tokenizer and chat template")
    _name_flag(parser)
    gateway_flags(parser)
    for role in ("targets", "drafts"):
        add(f"--wait-for-{role}", type=values.whole_number(0), default=0, metavar="N", help="before first being ready")
    summary = "be ready with no target, whatever --wait-for-* say; a request waits for one for --outage-timeout"
    add("--ready-without-targets", action="store_true", help=summary)
    summary = "after which a client is told to connect again, and so finds new gateways; 0 is never (default 60)"
    add("--connection-age", type=values.seconds_or_zero, default=60.0, metavar="SECONDS", help=summary)
    summary = "after SIGTERM, go on taking requests while load balancers catch up (default 0)"
    add("--drain-delay", type=values.seconds_or_zero, default=0.0, metavar="SECONDS", help=summary)
    summary = "with --service: for requests from other pools' gateways (default: any free)"
    add("--stream-port", type=values.port, default=0, metavar="PORT", help=summary)
    _process_flags(parser)
    _pool_flags(parser)


def _target(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _worker_flags(parser, "target")
    _lora_flag(parser)
    _speculation_flags(parser)
    _drafts_flags(parser, "to run in this process, on this device, for this target alone")
    add("--draft-name", action="append", metavar="NAME", help="in status, for each --draft (default: MODEL)")
    add("--draft-kv-cache-size", type=values.size, metavar="SIZE", help="for each real --draft, which needs it")
    add(
        "--head",
        metavar="MODEL",
        help="a head or mtp that the pool's draft workers run: keep the features that it reads",
    )
    draft_quantization_flag(add)
    draft_limit_flags(add)


def _worker_flags(parser: ArgumentParser, role: str) -> None:
    add = parser.add_argument
    add("--model", f"--{role}", required=True, help=f"{values.MODEL_HELP}, or emulated:PROFILE")
    _name_flag(parser)
    _engine_flags(parser, role)
    _transfer_flag(parser)
    learning_flags(parser, has_target=role == "target")
    add("--grpc-port", type=values.port, default=0, metavar="PORT", help="default: any free port")
    add("--stream-port", type=values.port, default=0, metavar="PORT", help="for the pool's members (default: any free)")
    add(
        "--shared-device",
        metavar="NAME",
        help="workers of one machine that give the same name take turns, each on all the cores",
    )
    add("--instance", metavar="NAME", help="in status; the operator needs the pod's (default: this machine's name)")
    _process_flags(parser)
    _pool_flags(parser)


def _process_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--advertise-host", metavar="ADDRESS", help="what peers connect to (default: --host, or this machine's)")
    summary = "pools that give the same name share its requests by their targets, so that one can replace another"
    add("--service", metavar="NAME", help=summary)
    _metrics_flag(parser)
    summary = "after SIGTERM, the longest that it finishes or hands over its requests (default 25)"
    add("--drain-timeout", type=values.seconds_or_zero, default=25.0, metavar="SECONDS", help=summary)
    _stall_flag(parser, "how long its loop may stand still before /livez fails")


def _stall_flag(parser: ArgumentParser, summary: str) -> None:
    summary += " (default 60)"
    parser.add_argument("--stall-timeout", type=values.seconds, default=60.0, metavar="SECONDS", help=summary)


def _metrics_flag(parser: ArgumentParser) -> None:
    summary = "for /metrics and the probes (default: any free port)"
    parser.add_argument("--metrics-port", type=values.port, default=0, metavar="PORT", help=summary)


def _dry_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--flags-only", action="store_true", help="read no file and no model")
    add("--check-redis", action="store_true", help="also fail unless Redis answers")
    add("--pool-model", metavar="MODEL", help="for a draft: its targets' model, whose tokenizer it must have")
    add("role", choices=("gateway", "draft", "target"), help="the command to try")
    add("words", nargs=REMAINDER, metavar="FLAGS", help="that command's own")


def _operator(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--namespace", help="default: the pod's, or the kubeconfig's")
    add("--deployment", metavar="NAME", help="serve only the autoscalers that name this target Deployment")
    add("--interval", type=values.seconds, default=5.0, metavar="SECONDS", help="between decisions (default 5)")
    add("--lease", type=values.whole_number(3), default=15, metavar="SECONDS", help="before another takes over")
    _host_flag(parser)
    _metrics_flag(parser)
    _log_flags(parser)


def _check(parser: ArgumentParser) -> None:
    _address_flag(parser)
    summary = "for the pool to become ready or to wake, and for each step (default 120)"
    parser.add_argument("--timeout", type=values.seconds, default=120.0, metavar="SECONDS", help=summary)


def _speculation_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--speculation", type=values.speculation, default="auto", metavar="auto|off|K", help="tokens drafted a round")
    summary = "under auto: the most tokens in a proposal (default %(default)s)"
    add(
        "--max-speculation",
        type=values.whole_number(1, MAX_SPECULATION),
        default=MAX_SPECULATION,
        metavar="K",
        help=summary,
    )
    summary = "at most, for a draft (default %(default)s)"
    add("--draft-wait", type=values.seconds, default=SpeculativeConfig.draft_wait_s, metavar="SECONDS", help=summary)
    for name, summary in TECHNIQUES.items():
        add(f"--{name.replace('_', '-')}", choices=("on", "off"), default="on", help=f"under auto: {summary}")
    summary = "of finished answers that a target keeps for its n-gram proposer (default %(default)s)"
    tokens = SpeculativeConfig.lookup_history_tokens
    add("--lookup-history", type=values.whole_number(0), default=tokens, metavar="TOKENS", help=summary)


def _name_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--served-model-name", metavar="NAME", help="in the API and in status (default: MODEL)")


def _lora_flag(parser: ArgumentParser) -> None:
    add, summary = (
        parser.add_argument,
        "LoRA adapters, which a request names as its model: folders, Hugging Face names or s3://BUCKET/PREFIX",
    )
    add("--lora-modules", type=values.lora_module, nargs="+", action="extend", metavar="NAME=PATH", help=summary)


def _transfer_flag(parser: ArgumentParser) -> None:
    summary = "how long a peer may be silent before its KV is recomputed (default 5)"
    parser.add_argument("--transfer-timeout", type=values.seconds, default=5.0, metavar="SECONDS", help=summary)


def _engine_flags(parser: ArgumentParser, role: str) -> None:
    add = parser.add_argument
    quantization = "auto" if role == "draft" else "none"
    cpu, gpu = batch_limits(role, on_gpu=False), batch_limits(role, on_gpu=True)
    add("--device", type=values.device, default="auto", metavar="auto|cpu|cuda[:N]", help="auto: CUDA if there is any")
    if role == "target":
        add("--tensor-parallel", type=values.whole_number(1, 64), default=1, metavar="T", help="devices for one target")
        add("--deterministic", action="store_true", help="on GPUs, the same tokens in any batch, at some cost in speed")
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add("--dtype", type=values.dtype, choices=dtypes, default="auto", help="of weights and KV; half is float16")
    add(
        "--quantization",
        choices=sorted({quantization, "none", *QUANTIZATIONS}),
        default=quantization,
        help="of weights",
    )
    add("--max-model-len", type=values.context_length, metavar="TOKENS|auto", help="prompt plus answer, such as 32K")
    add("--kv-cache-size", type=values.size, metavar="SIZE", help="the most for a worker, such as 2GiB")
    summary = "the most of a GPU's memory to use, or on a CPU of the machine's, unless --kv-cache-size is given"
    add("--gpu-memory-utilization", type=values.part, metavar="SHARE", help=summary)
    add("--host-cache-size", type=values.size_or_zero, metavar="SIZE", help="for KV that does not fit on the device")
    summary = f"in one pass, beside prefills (default {cpu.batch_size} on a CPU, {gpu.batch_size} on a GPU)"
    add("--max-batch-size", type=values.count, metavar="REQUESTS", help=summary)
    summary = f"in one pass (default {cpu.max_tokens} on a CPU, {gpu.max_tokens} on a GPU)"
    add("--max-batch-tokens", type=values.tokens, metavar="TOKENS", help=summary)
    add("--max-active-requests", type=values.count, metavar="N", help="that a worker keeps KV for (default 8 batches)")
    kernels = ("auto", "amx", "avx512-bf16", "avx512-vnni", "avx512", "avx2-vnni", "avx2", "triton", "twins", "torch")
    add("--kernels", choices=kernels, default="auto", help="auto: the fastest that the device and the model allow")
    add("--threads", type=values.whole_number(1, 1024), metavar="N", help="default: the cores, within any CPU quota")


def _pool_flags(parser: ArgumentParser, redis_help: str = "the pool's Redis", needs_redis: bool = True) -> None:
    add = parser.add_argument
    _host_flag(parser)
    url = os.environ.get("SPECPOOL_REDIS_URL") or None
    add("--redis-url", default=url, required=needs_redis and not url, metavar="URL", help=redis_help)
    add("--pool", default="default", metavar="NAME", help="tells apart pools that share a Redis")
    _log_flags(parser)


def _log_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--log-format", choices=("text", "json"), default="text")
    levels = ("debug", "info", "warning", "error", "critical")
    parser.add_argument("--log-level", type=str.lower, choices=levels, default="info", help="info: every request")


def _host_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1)")


def _status(parser: ArgumentParser) -> None:
    _address_flag(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every counter of each worker")
    summary = "redraw every so often, with rates (default 1)"
    parser.add_argument("--watch", nargs="?", type=values.seconds, const=1.0, metavar="SECONDS", help=summary)


def _generate(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="default: standard input")
    _request_flags(parser)


def _chat(parser: ArgumentParser) -> None:
    parser.add_argument("message", nargs="?", help="default: a conversation on a terminal, else standard input")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    _request_flags(parser)


def _request_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _address_flag(parser)
    add("--model", help="an adapter, or the model that the pool must be serving")
    add("--timeout", type=values.seconds, metavar="SECONDS", help="for each answer")
    for name in ("max-tokens", "top-k", "seed"):
        add(f"--{name}", type=int, metavar="N")
    for name in ("temperature", "top-p", "min-p", "presence-penalty", "frequency-penalty", "repetition-penalty"):
        add(f"--{name}", type=float, metavar="X")
    add("--logit-bias", type=values.logit_bias, action="append", metavar="TOKEN_ID=BIAS", help="may be repeated")
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--stop-token-id", dest="stop_token_ids", type=int, action="append", metavar="ID", help="may be repeated")
    add("--ignore-eos", action="store_true")
    add("--speculation", type=values.speculation, metavar="auto|off|K")
    add("--decoding", choices=DECODINGS, help="foreal lets the draft model finish sentences, which changes the text")
    add("--lead-tokens", type=int, metavar="N", help="for foreal: the least that the target writes of each sentence")
    add("--json-schema", metavar="JSON", help="that the answer must follow")
    add("--regex", help="that the whole answer must match")
    add("--choice", action="append", metavar="TEXT", help="the answer is one of these; may be repeated")
    add("--priority", type=int, metavar="N", help="lower goes first")
    add("--stats", action="store_true", help="print speed and speculation figures to standard error")


def _address_flag(parser: ArgumentParser) -> None:
    add, summary = (parser.add_argument, "with grpcs:// before it for TLS; commas part several (default %(default)s)")
    add("--address", default=DEFAULT_ADDRESS, metavar="HOST:GRPC_PORT", help=summary)
    credential_flags(add)

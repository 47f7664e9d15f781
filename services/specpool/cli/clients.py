"""The commands that talk to a running pool."""

import json
import sys
import time
from argparse import Namespace
from typing import Any

from specpool.client.attempts import MAX_RETRIES
from specpool.client.results import Completion
from specpool.client.sync import Client, Stream
from specpool.errors import InvalidRequestError, SpecpoolError
from specpool.params import SamplingOptions

_STRUCTURES = ("json_schema", "regex", "choice")
_FURTHER = (*_STRUCTURES, "priority")


def client_for(args: Namespace, model: str | None = None, max_retries: int = 0) -> Client:
    """Without retries unless asked, since a command that examines a pool must report overload."""
    return Client(args.address, model=model, max_retries=max_retries, api_key=args.api_key, ca_file=args.ca_file)


def generate(args: Namespace) -> None:
    with client_for(args, args.model, MAX_RETRIES) as client:
        prompt = _standard_input() if args.prompt is None else args.prompt
        _check_whole(_print_answer(_stats_label(client, args), client.generate_stream(prompt, **_options(args))), args)


def chat(args: Namespace) -> None:
    history: list[dict[str, Any]] = [{"role": "system", "content": args.system}] if args.system else []
    with client_for(args, args.model, MAX_RETRIES) as client:

        def answer(text: str) -> None:
            if not text.strip():
                raise InvalidRequestError("the message is empty")
            question = {"role": "user", "content": text}
            completion = _print_answer(
                _stats_label(client, args), client.chat_stream([*history, question], **_options(args))
            )
            _check_whole(completion, args)
            history.extend([question, completion.message])

        if args.message is not None or not sys.stdin.isatty():
            return answer(_standard_input() if args.message is None else args.message)
        print(f"Talking to {client.status().model}. Ctrl-C stops an answer; Ctrl-D leaves.", file=sys.stderr)
        while (text := _ask()) is not None:
            try:
                answer(text)
            except KeyboardInterrupt:
                print()
            except SpecpoolError as error:
                print(f"error: {error}", file=sys.stderr)
    return None


def _options(args: Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name, None) for name in (*SamplingOptions.__annotations__, *_FURTHER)}
    return options | {"logit_bias": dict(args.logit_bias or ()), "timeout_s": args.timeout}


def _stats_label(client: Client, args: Namespace) -> str | None:
    if not args.stats:
        return None
    return "emulated" if any(worker.emulated_slowdown for worker in client.status().workers) else "measured"


def _print_answer(stats_label: str | None, stream: Stream) -> Completion:
    started = time.perf_counter()
    first = None
    with stream:
        for chunk in stream:
            first = first or time.perf_counter()
            print(chunk.reasoning, end="", file=sys.stderr, flush=True)
            print(chunk.text, end="", flush=True)
        completion = stream.result()
    print(flush=True)
    if stats_label and first:
        tokens, figures = completion.usage.completion_tokens, completion.speculation
        print(
            f"{tokens} tokens; first after {first - started:.2f} s, then "
            f"{(tokens - 1) / (time.perf_counter() - first):.1f} a second; {completion.tokens_per_round:.2f} a round; "
            f"{figures.accepted_tokens} of {figures.drafted_tokens} drafted accepted; seed {completion.seed} "
            f"({stats_label})",
            file=sys.stderr,
        )
    return completion


def _check_whole(completion: Completion, args: Namespace) -> None:
    """Free text that was cut is still of use, and gets a note. Half of a structure is an error.

    Only a limit can cut one, since a stop waits until it is valid.
    """
    if completion.finish_reason != "length":
        return
    count = completion.usage.completion_tokens
    cause = f"after {count} tokens, by --max-tokens or the context's length"
    flag = next((name for name in _STRUCTURES if getattr(args, name) is not None), None)
    if flag and not _is_whole(completion.text, args):
        raise SpecpoolError(f"the answer was cut {cause}, so it does not follow --{flag.replace('_', '-')}")
    # A script that gave --max-tokens has got what it asked for.
    if not flag and (count != args.max_tokens or sys.stderr.isatty()):
        print(f"the answer was cut {cause}", file=sys.stderr)


def _is_whole(text: str, args: Namespace) -> bool:
    """A text that fits counts only if nothing could have followed it."""
    if args.choice:
        return text in args.choice and not any(each.startswith(text) for each in {*args.choice} - {text})
    if args.regex is not None:
        return False
    try:
        json.loads(text)
    except ValueError:
        return False
    return not text[-1].isdigit()


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"standard input is not UTF-8 text: {error}") from None


def _ask() -> str | None:
    try:
        return input("> ")
    except EOFError:
        print()
        return None

"""vLLM's offline interface, on a pool of its own."""

import asyncio
import contextlib
import functools
import itertools
import json
import numbers
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from specpool.client.aio import AsyncClient
from specpool.client.requests import Messages
from specpool.client.sync import Client
from specpool.errors import InvalidRequestError, SpecpoolError, StartupError
from specpool.offline.outputs import RequestOutput, request_output
from specpool.offline.pacing import Pacer, concurrency_for
from specpool.offline.private_pool import PrivatePool
from specpool.offline.sampling import SamplingParams
from specpool.params import room_after

Prompt = str | Sequence[int] | Mapping[str, Any]
Sampling = SamplingParams | Sequence[SamplingParams] | None
Result = TypeVar("Result")

_Prepared = tuple[str | None, list[int]]
_Prepare = Callable[[AsyncClient, Any], Awaitable[_Prepared]]

_PATIENCE_S = 120.0
_CONVERTING_S = 600.0  # for a prompt's turn at the tokenizer, behind all the others that are under way
_SWITCHES = ("deterministic",)  # serve's flags that have no --no- form

_user_pids: set[int] = set()  # this process once it has called a pool, and any that had done so before forking it


class LLM:
    """Loads a model in processes of its own, which end with `close`, with this object, or with the program."""

    def __init__(self, model: str | os.PathLike[str], **flags: object) -> None:
        """`flags` are those of `specpool serve`, such as `draft="..."` or `max_model_len=4096`."""
        if "config" in flags:  # its flags could open the pool to others
            raise InvalidRequestError("give flags as keyword arguments, and not in a config file")
        _refuse_a_fork()
        self._pool = PrivatePool([f"--target={os.fspath(model)}", *_words(flags)])
        _user_pids.add(os.getpid())
        self._ids = itertools.count()
        with Client(self._pool.address, api_key=self._pool.key) as client:
            targets = [each for each in client.status(timeout_s=_PATIENCE_S).workers if each.role == "target"]
        self._max_model_len = min(each.max_model_len for each in targets)
        self._concurrency = concurrency_for(len(targets))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        lora_request: str | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. A prompt is text, token ids, or `{"prompt_token_ids": ids}`."""
        every: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if every and isinstance(every[0], numbers.Integral):
            every = [every]
        return self._run(every, _prepare_prompt, sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Sampling = None,
        use_tqdm: bool = True,
        lora_request: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """For one conversation or many. The text is all that the model writes, with any reasoning and tool calls."""

        async def prepare(client: AsyncClient, conversation: Messages) -> _Prepared:
            if isinstance(conversation, str):
                raise InvalidRequestError("a conversation is a list of messages; `generate` takes text")
            token_ids = await client.tokenize(
                conversation,
                timeout_s=_CONVERTING_S,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            return await client.detokenize(token_ids, timeout_s=_CONVERTING_S), token_ids

        every: list[Any] = list(messages)
        if every and isinstance(every[0], Mapping):
            every = [every]
        return self._run(every, prepare, sampling_params, use_tqdm, lora_request)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams.of_the_model()

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self, prompts: list[Any], prepare: _Prepare, sampling: Sampling, shows_progress: bool, adapter: str | None
    ) -> list[RequestOutput]:
        from specpool_loadgen.progress import Progress, tell_nobody  # it is slow to import, and few programs get here

        _refuse_a_fork()
        self._pool.check()
        settings = _one_each(sampling or self.get_default_sampling_params(), len(prompts))
        request_ids = [str(next(self._ids)) for _ in prompts]

        async def answer_all(tell: Callable[[float, str], None]) -> list[RequestOutput]:
            async with AsyncClient(self._pool.address, model=adapter, api_key=self._pool.key) as client:

                async def check(index: int) -> _Prepared:
                    text, token_ids = await prepare(client, prompts[index])
                    room_after(len(token_ids), self._max_model_len)
                    return text, token_ids

                async def answer(index: int) -> RequestOutput:
                    text, token_ids = prepared[index]
                    options = settings[index].options(self._max_model_len - len(token_ids))
                    completion = await client.generate(token_ids, **options)
                    return request_output(request_ids[index], text, token_ids, completion)

                # Every prompt is checked first, so that a bad one near the end does not cost hours of answers.
                prepared = await self._map(check, len(prompts), tell_nobody)
                return await self._map(answer, len(prompts), tell)

        with Progress() if shows_progress else contextlib.nullcontext() as progress:
            tell = progress.step("generating", minor=True) if progress else tell_nobody
            future = asyncio.run_coroutine_threadsafe(answer_all(tell), _event_loop())
            try:
                return future.result()
            finally:
                future.cancel()  # after a Ctrl-C, this frees the pool for the next call

    async def _map(
        self, work: Callable[[int], Awaitable[Result]], count: int, tell: Callable[[float, str], None]
    ) -> list[Result]:
        pacer, results = Pacer(self._concurrency, _PATIENCE_S), dict[int, Result]()

        async def handle(index: int) -> None:
            try:
                results[index] = await pacer.insist(lambda: work(index))
            except SpecpoolError as error:
                error.args = (f"prompt {index}: {error}",)
                raise

        async def watch() -> None:
            self._pool.check()
            tell(len(results) / count, f"{len(results):,} of {count:,} prompts")

        await pacer.for_each(range(count), handle, watch)
        return [results[index] for index in range(count)]


async def _prepare_prompt(client: AsyncClient, prompt: Any) -> _Prepared:
    text, token_ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
    if isinstance(prompt, Mapping):
        if others := prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError(f"{min(map(str, others))} is not supported; give prompt or prompt_token_ids")
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if token_ids is None and isinstance(text, str):
        return text, await client.tokenize(text, timeout_s=_CONVERTING_S)
    if isinstance(token_ids, Iterable) and not isinstance(token_ids, bytes):
        token_ids = list(token_ids)
        if all(isinstance(each, numbers.Integral) for each in token_ids):
            return text, list(map(int, token_ids))
    raise InvalidRequestError("a prompt is text or token ids; `chat` takes messages")


def _one_each(sampling: SamplingParams | Sequence[SamplingParams], count: int) -> Sequence[SamplingParams]:
    every = sampling if isinstance(sampling, list | tuple) else [sampling] * count
    if len(every) != count:
        raise InvalidRequestError(f"there are {count} prompts and {len(every)} SamplingParams")
    if len(valid := [each for each in every if isinstance(each, SamplingParams)]) < count:
        raise InvalidRequestError("sampling_params takes specpool.SamplingParams")
    return valid


def _words(flags: Mapping[str, object]) -> Iterator[str]:
    for name, given in flags.items():
        flag = name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                yield f"--{flag}"
            elif value is False:
                yield from [f"--no-{flag}"] * (name not in _SWITCHES)
            elif isinstance(value, Mapping):
                yield f"--{flag}={json.dumps(dict(value), default=str)}"
            elif value is not None:
                yield f"--{flag}={str(value).removeprefix('torch.') if name == 'dtype' else value}"


def _refuse_a_fork() -> None:
    """A fork has the state of gRPC and of the event loop without their threads, so a call would wait for ever."""
    if _user_pids - {os.getpid()}:
        advice = 'make every call in that process, or start this one with multiprocessing.get_context("spawn")'
        raise StartupError(f"LLM does not work in a process that was forked from one that has used LLM; {advice}")


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """It runs on a thread of its own, since the caller's may be running one, as in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="specpool", daemon=True).start()
    return loop

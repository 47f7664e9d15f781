"""Heads on the native kernels."""

import time
from collections.abc import Sequence
from ctypes import byref, c_void_p

import numpy as np
import torch
from numpy.typing import NDArray

from specpool.core.history import History
from specpool.runner.backends.cpu.model import NativeModel
from specpool.runner.input_batch import Segment, features_of
from specpool.runner.model import Ended, Launched
from specpool.runner.sampling import BadLogitsError, Choice, Logits
from specpool.runner.weights.files import WeightFiles

Floats = NDArray[np.float32]


class NativeHead(NativeModel):
    """A head that drafts token by token. Its state after a pass stands in for the next draft token's feature."""

    def forward(self, segments: Sequence[Segment]) -> Logits:
        features, at = self._features_of(segments), 0
        for tokens, start, row, *_ in segments:
            if start >= len(row.tokens) and row.carried is not None:
                features[at : at + len(tokens)] = row.carried
            at += len(tokens)
        self._decoder.fusion.features = features.ctypes.data
        (outputs, states), end = self._with_states(segments), 0
        for each in (each for each in segments if each.logit_rows):
            end += each.logit_rows
            each.row.carried = states[end - 1]
        return self._for_all_tokens(outputs)

    def _features_of(self, segments: Sequence[Segment]) -> Floats:
        return (features_of(segments, self._description.hidden_size).astype(np.uint32) << 16).view(np.float32)

    def _with_states(self, segments: Sequence[Segment]) -> tuple[Logits, Floats]:
        states = np.empty((sum([each.logit_rows for each in segments]), self._description.hidden_size), np.float32)
        self._decoder.fusion.states = states.ctypes.data
        return self._run(segments), states


class NativeBlockHead(NativeHead):
    """`chain` drafts. `forward` is the pass over a block alone, which is what timing needs."""

    def _read_rest(self, files: WeightFiles) -> None:
        assert self._description.block
        self._block = block = self._description.block
        self.chain_steps = block.most_tokens
        if block.markov:
            table, bias = block.markov
            self._table = files.weight(table, torch.arange(table.outputs)).values
            self._bias = self._packer.table(bias)
        if block.confidence:
            self._confidence = files.weight(block.confidence, torch.arange(1)).dense()[0].numpy()
            self._confidence_bias = float(files.bias(block.confidence, torch.arange(1)) or 0)

    def chain(self, segments: Sequence[Segment], steps: Sequence[int]) -> Launched[list[list[Choice]]]:
        started_s, block = time.perf_counter(), self._block
        self._store_context(segments)
        drafts: list[list[Choice]] = [[] for _ in segments]
        if drafting := [index for index, count in enumerate(steps) if count]:
            rows = block.size - block.first_row
            outputs, states = self._with_states([segments[index].block_after(block, rows) for index in drafting])
            for depth in range(max(steps)):
                going = [(at, i) for at, i in enumerate(drafting) if len(drafts[i]) == depth < steps[i]]
                own = [at * rows + depth for at, _ in going]
                self._extend([(segments[i], drafts[i]) for _, i in going], outputs[own], states[own])
        return Ended(drafts, time.perf_counter() - started_s)

    def _store_context(self, segments: Sequence[Segment]) -> None:
        features, batch = self._features_of(segments), self._batch([each._replace(logit_rows=0) for each in segments])
        self._decoder.fusion.features = features.ctypes.data
        self._call("store_context", byref(self._decoder), c_void_p(batch.buffer_info()[0]), len(segments))

    def _extend(self, drafts: list[tuple[Segment, list[Choice]]], outputs: Logits, states: Floats) -> None:
        """Adds one token to each draft, unless its logits are not finite."""
        histories = [History(each.row.tokens, [choice.token for choice in draft]) for each, draft in drafts]
        if self._block.markov and drafts:
            before = [draft[-1].token if draft else each.tokens[-1] for each, draft in drafts]
            rows, bias = self._table[before].float().numpy(), np.empty_like(outputs)
            self._call("multiply", byref(self._bias), c_void_p(rows.ctypes.data), len(rows), c_void_p(bias.ctypes.data))
            outputs, states = outputs + bias, np.concatenate([states, rows], axis=1)
        for (each, draft), history, logits, state in zip(
            drafts, histories, self._for_all_tokens(outputs), states, strict=True
        ):
            try:
                choice = each.row.sampler.propose(logits, history, masks=not draft)
            except BadLogitsError:
                continue
            if self._block.confidence:
                logit = state[: len(self._confidence)] @ self._confidence + self._confidence_bias
                choice = choice._replace(confidence=0.5 + 0.5 * float(np.tanh(logit / 2)))
            draft.append(choice)

    def _call(self, name: str, *arguments: object) -> None:
        getattr(self._library, f"specpool_{name}")(c_void_p(self._runtime), *arguments)

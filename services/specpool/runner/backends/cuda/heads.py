"""A head's passes. Like a decoder's, they only queue work of fixed shapes."""

from collections.abc import Callable

import torch

from specpool.runner.backends.cuda.decoder import Cache, Decoder
from specpool.runner.backends.cuda.layout import Batch
from specpool.runner.backends.cuda.weights import Attention


class HeadDecoder(Decoder):
    """A head that drafts token by token."""

    features: torch.Tensor  # bfloat16, with a row for each token of the next pass. Its shard sets and fills this

    def hidden(self, batch: Batch, cache: Cache) -> torch.Tensor:
        (normed, residual), fusion = self._layers(batch, cache), self._description.fusion
        self._carried = residual if fusion and not fusion.carries_normed else normed
        return normed

    def _carry(self, rows: torch.Tensor) -> None:
        self.features[: len(rows)] = self._carried.index_select(0, rows)

    def _features_for(self, batch: Batch) -> torch.Tensor:
        return self.features[: len(batch.tokens)].to(self.weights.embedding.dtype, copy=True)

    def _enter(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        own, fusion = self.weights.as_head, self._description.fusion
        if not (own and fusion and own.embedding_norm is not None):
            return super()._enter(batch)
        embeddings, features = self.weights.embedding.index_select(0, batch.tokens), self._features_for(batch)
        normed = self._normed(features, own.feature_norm)
        joined = torch.cat([self._normed(embeddings, own.embedding_norm), normed], dim=1)
        if not own.projection:
            return joined, normed if fusion.norms_residual else features
        residual = self._times(joined, own.projection)
        return self._normed(residual, self.weights.layers[0].mixer_norm), residual


class BlockDecoder(HeadDecoder):
    def store_context(self, batch: Batch, cache: Cache) -> None:
        assert self.weights.as_head
        x = self._normed(self._features_for(batch), self.weights.as_head.feature_norm)
        for layer, place in zip(self.weights.layers, self.layout.places, strict=True):
            assert isinstance(layer.mixer, Attention)
            self._store(x, layer.mixer, place, batch, cache)

    def draft(
        self, batch: Batch, cache: Cache, sample: Callable[[torch.Tensor, int, torch.Tensor | None], torch.Tensor]
    ) -> None:
        """`batch` is whole blocks. `sample` takes one position's logits, and any confidence that replaces its own."""
        block, own, head = self._description.block, self.weights.as_head, self.weights.head
        assert block and own and head
        rows = self._layers(batch, cache, block.size)[0].view(-1, block.size, self._description.hidden_size)
        states = rows[:, block.first_row : block.first_row + block.most_tokens].transpose(0, 1).contiguous()
        outputs = self._times(states.flatten(0, 1), head).view(*states.shape[:2], -1)
        tokens = batch.tokens[:: block.size]
        for step, (logits, state) in enumerate(zip(outputs, states, strict=True)):
            if own.markov:
                before = own.markov[0].index_select(0, tokens)
                logits, state = logits + self._times(before, own.markov[1]), torch.cat([state, before], dim=1)
            confidence = None
            if own.confidence:
                inputs = state[:, : own.confidence.weight.shape[1]].contiguous()
                confidence = self._times(inputs, own.confidence)[:, 0].float().sigmoid()
            tokens = sample(self._for_all_tokens(logits), step, confidence)

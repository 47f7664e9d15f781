"""The weights that transformers would make of a checkpoint, where its files and its config disagree too."""

import logging
from collections.abc import Iterable, Iterator

import torch

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Description, Experts, Linear, Part, linear
from specpool.runner.weights import formats
from specpool.runner.weights.stored import StoredModule, StoredTensors
from specpool.runner.weights.weight import MisfitError, Weight, stacked
from specpool.spec_decode.proposer import SELF

logger = logging.getLogger(__name__)

_COMPARED_ROWS = 1024
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class WeightFiles:
    """Names are the description's. `rows` picks any of a Linear's outputs, in any order."""

    def __init__(self, checkpoint: Checkpoint, description: Description) -> None:
        self._checkpoint = checkpoint
        self._description = description
        self._tensors = StoredTensors(checkpoint, checkpoint.tensors(description.renames))
        self._unused_biases = {name for name in self._tensors.headers if name.endswith(".bias")}
        is_tied = any(
            getattr(each, "tie_word_embeddings", False) for each in (checkpoint.config, checkpoint.text_config)
        )
        vocabulary, hidden = description.vocabulary, description.hidden_size
        shape = vocabulary.stored_inputs if vocabulary else description.vocab_size, hidden
        self.embedding = linear(_HEAD if is_tied and not self._has(_EMBEDDING) else _EMBEDDING, *shape)
        # The back ends look up an embedding's rows in floats, and may stack a router with a gate that is in floats.
        routers = (layer.mlp.router for layer in description.layers if isinstance(layer.mlp, Experts))
        self._as_floats = {part.module for matrix in (self.embedding, *routers) for part in matrix.parts}
        self.head: Linear | None = linear(_HEAD, *shape)  # None if it is the embedding
        if is_tied and not (self._has(_HEAD) and self._differs_from_embedding(self.head)):
            self.head = None
        if vocabulary:
            inputs, outputs = self.embedding.parts[0].module, (self.head or self.embedding).parts[0].module
            self.embedding = Linear((Part(inputs, vocabulary.stored_inputs, vocabulary.inputs),), hidden)
            self.head = Linear((Part(outputs, vocabulary.stored_outputs, vocabulary.outputs),), hidden)

    def close(self) -> None:
        """Call it once the whole model has been read, since it warns of biases that were not."""
        self._tensors.close()
        if unused := self._unused_biases:
            message = "ignoring %d biases of %s, such as %s, since its config does not call for them"
            logger.warning(message, len(unused), self._checkpoint.name, min(unused))

    def norm(self, name: str, size: int) -> torch.Tensor:
        return self.read(name, (size,)).float() + self._description.norm_offset

    def final_norm(self) -> torch.Tensor:
        return self.norm("model.norm.weight", self._description.hidden_size) * self._description.logit_scale

    def weight(self, matrix: Linear, rows: torch.Tensor, columns: range | None = None) -> Weight:
        pieces, places, columns = [], [], columns or range(matrix.depth)
        try:
            for part, own, place in self._picked(matrix, rows):
                first, end = int(own.min()), int(own.max()) + 1
                span = self._span(part, matrix.depth, slice(first, end)).columns(columns.start, columns.stop)
                pieces.append(span.rows(own - first))
                places.append(place)
            return pieces[0] if len(pieces) == 1 else stacked(pieces).rows(torch.cat(places).argsort())
        except MisfitError as error:
            raise self.misfit(matrix, str(error)) from error

    def misfit(self, matrix: Linear, reason: str) -> StartupError:
        return self._checkpoint.refuse(f"the kernels cannot run {matrix.parts[0].module}: {reason}")

    def bias(self, matrix: Linear, rows: torch.Tensor) -> torch.Tensor | None:
        """Returns float32. transformers starts a missing bias at zero."""
        if not any(part.is_biased for part in matrix.parts):
            return None
        bias = torch.zeros(len(rows))
        for part, own, place in self._picked(matrix, rows):
            if (name := f"{part.module}.bias") in self._tensors.headers:
                self._unused_biases.discard(name)
                bias[place] = StoredModule(self._tensors, part).read("bias", (part.stored_outputs,))[own].float()
        return bias

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._tensors.read(name, shape)

    def _picked(self, matrix: Linear, rows: torch.Tensor) -> Iterator[tuple[Part, torch.Tensor, torch.Tensor]]:
        found = (part.otherwise if part.otherwise and not self._has(part.module) else part for part in matrix.parts)
        return picked(found, rows)

    def _span(self, part: Part, depth: int, rows: slice) -> Weight:
        weight = formats.read_rows(StoredModule(self._tensors, part), self._checkpoint.scheme, depth, rows)
        # A copy of the target is rounded further, even from weights that were published in 8 bits.
        is_rounded_again = self._checkpoint.method == SELF and weight.form in ("int8", "fp8")
        as_floats = is_rounded_again or (weight.form != "none" and part.module in self._as_floats)
        return Weight(weight.dense()) if as_floats else weight

    def _has(self, module: str) -> bool:
        return formats.is_stored(StoredModule(self._tensors, Part(module, 0, ())))

    def _differs_from_embedding(self, head: Linear) -> bool:
        for rows in torch.split(torch.arange(head.outputs), _COMPARED_ROWS):
            if not torch.equal(*(self.weight(each, rows).dense() for each in (head, self.embedding))):
                message = "%s has tie_word_embeddings, but its %s.weight differs from its embeddings; using it"
                if self._checkpoint.text_config.tie_word_embeddings:  # a multimodal config has it by default
                    logger.warning(message, self._checkpoint.name, _HEAD)
                return True
        return False


def picked(parts: Iterable[Part], rows: torch.Tensor) -> Iterator[tuple[Part, torch.Tensor, torch.Tensor]]:
    """Each part that has any of the rows, with which of its stored outputs they are, and their places in `rows`."""
    first = 0
    for part in parts:
        (places,) = ((rows >= first) & (rows < first + len(part.rows))).nonzero(as_tuple=True)
        own, stored, first = rows[places] - first, part.rows, first + len(part.rows)
        if len(places):
            yield (
                part,
                stored.start + stored.step * own if isinstance(stored, range) else torch.tensor(stored)[own],
                places,
            )

"""Which draft models can learn online, what of them changes, and what that takes."""

from specpool.core.learning.draft import SLOTS
from specpool.core.learning.sample import ANSWER_TOKENS, PROMPT_TOKENS
from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.models.drafts.heads import Head
from specpool.models.drafts.vocabulary import AdaptedModel
from specpool.models.emulated import is_emulated
from specpool.perf.memory import GPU_PROCESS_BYTES, PROCESS_BYTES

RANK = 16
_KEPT_HIDDEN_SIZES = 28  # what a layer keeps of a token for the backward pass, roughly
_LOGIT_COPIES = 4


def check_learnable(source: str, draft: Checkpoint) -> None:
    if is_emulated(source):
        reason = "an emulated device has no weights"
    elif isinstance(draft, Head):
        reason = "a head reads the target's features, which are not kept. `specpool train-draft` trains one"
    elif isinstance(draft, AdaptedModel):
        reason = "it is a copy of the target, or has a trimmed vocabulary or another tokenizer"
    elif draft.scheme:
        reason = "its weights were published quantized; use the original, which the worker may still quantize"
    elif obstacle := draft.obstacle():
        reason = f"the tuned kernels cannot run it: {obstacle}"
    else:
        return
    raise StartupError(f"--learn cannot train {draft.name}: {reason}")


def learned_modules(draft: Checkpoint) -> dict[str, tuple[int, int]]:
    """Each one's outputs and depth. Leaving the lower layers alone halves the backward pass and an adapter's cost."""
    description = draft.describe()
    upper = tuple(f"model.layers.{index}." for index in range(len(description.layers) // 2, len(description.layers)))
    parts = ((part, each.depth) for each in description.adaptable() for part in each.parts)
    return {part.module: (part.stored_outputs, depth) for part, depth in parts if part.module.startswith(upper)}


def learning_bytes(draft: Checkpoint, *, on_gpu: bool) -> int:
    """Roughly: the trainer's process, its copy of the model and its longest step, and the worker's slots."""
    description = draft.describe()
    kept = _KEPT_HIDDEN_SIZES * description.hidden_size * (len(description.layers) + 1) // 2
    adapter = RANK * sum(map(sum, learned_modules(draft).values()))
    floats = (PROMPT_TOKENS + ANSWER_TOKENS) * kept + _LOGIT_COPIES * ANSWER_TOKENS * draft.vocab_size
    floats += (SLOTS + 6) * adapter  # the trainer has two versions, a copy, the gradients and Adam's two moments
    weight_bytes = draft.weight_bytes("bfloat16" if on_gpu else "float32", "none")
    return (GPU_PROCESS_BYTES if on_gpu else PROCESS_BYTES) + weight_bytes + 4 * floats

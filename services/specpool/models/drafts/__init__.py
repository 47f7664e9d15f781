"""Opens whatever can draft for a target: a model, a 4-bit copy of the target, or a head."""

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint, locate, open_checkpoint, open_folder
from specpool.models.drafts.heads import Head, open_head, open_own_head
from specpool.models.drafts.vocabulary import Trim, adapted
from specpool.models.emulated import is_emulated
from specpool.models.head_formats import is_head
from specpool.spec_decode.proposer import SELF

MTP = "mtp"  # as a source, this and SELF come from the target's own checkpoint


def open_draft(source: str, target: Checkpoint | None, name: str | None = None, trim: Trim = None) -> Checkpoint:
    """Only a model with the target's tokenizer can do without `target`. A head's weights are fetched too."""

    def needed_target() -> Checkpoint:
        if not target:
            raise StartupError(f"{source} drafts from its target's weights, so it needs --target")
        return target

    if is_emulated(source):
        return open_checkpoint(source, name)
    if source == SELF:
        return adapted(needed_target(), None, trim, copy_name=name or f"{needed_target().name} in 4 bits")
    if source == MTP:
        return open_own_head(needed_target(), name, trim)
    folder, own_name = locate(source)
    if is_head(folder):
        return open_head(source, name or own_name, folder, needed_target(), trim)
    return adapted(open_folder(source, name or own_name, folder), target, trim)


def may_be_head(source: str) -> bool:
    """Answers without opening a model, whose tokenizer takes a while to load."""
    return source == MTP or (source != SELF and not is_emulated(source) and is_head(locate(source)[0]))


def the_head(drafts: list[Checkpoint]) -> Head | None:
    """The head among a target's drafts, if there is one."""
    heads = {each.features_id: each for each in drafts if isinstance(each, Head)}
    if len(heads) > 1:
        names = " and ".join(each.name for each in heads.values())
        raise StartupError(f"a target keeps the features of one head, and {names} need different ones")
    return next(iter(heads.values()), None)


def draft_form(draft: Checkpoint, requested: str) -> str:
    """Resolves "auto" for a copy of the target, which is worth having only with fewer bits."""
    return "int4" if requested == "auto" and draft.method == SELF else requested

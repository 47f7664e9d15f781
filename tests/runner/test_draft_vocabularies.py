"""Drafts with fewer tokens, with another tokenizer, and made from the target itself."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specpool.errors import StartupError
from specpool.models.checkpoint import open_checkpoint
from specpool.models.description import UNPROPOSED
from specpool.models.drafts import draft_form, open_draft
from specpool.runner.loading import choose_kernels, load_model
from support import gpu
from support.passes import allocate, in_one_pass, relative_error
from support.tiny import EOS, VOCAB, prompt

OTHER_CORPUS = "there is the other brown dog which rests over those quick jumping foxes under one lazy old tree again"


def native(checkpoint, form="none"):
    return allocate(
        load_model(checkpoint, choose_kernels(checkpoint, "auto"), dtype="float32", quantization=form, threads=1), 4
    )


def true_logits(folder, tokens):
    with torch.no_grad():
        return (
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0].numpy()
        )


@pytest.mark.parametrize(
    ("form", "family", "load"),
    [
        ("number", "smollm2", native),
        ("pt", "llama3", native),
        ("json", "smollm2", gpu.load),
        ("number", "llama3", gpu.load),
    ],
)
def test_a_trimmed_draft_has_the_whole_models_logits_for_its_tokens(form, family, load, tiny, tmp_path):
    kept, trim = list(range(100)) if form == "number" else [301, 7, 150], tmp_path / f"tokens.{form}"
    torch.save(torch.tensor(kept), trim) if form == "pt" else trim.write_text(json.dumps(kept))

    logits = in_one_pass(load(open_draft(str(tiny(family)), None, trim=100 if form == "number" else trim)), prompt(20))

    kept = sorted({EOS, *kept})
    assert relative_error(logits[:, kept], true_logits(tiny(family), prompt(20))[:, kept]) < 1e-4
    assert (np.delete(logits, kept, axis=1) == UNPROPOSED).all()


@pytest.mark.parametrize("load", [native, gpu.load])
def test_a_draft_with_another_tokenizer_reads_and_proposes_the_same_text(load, tiny):
    folder, target = tiny(corpus=OTHER_CORPUS), open_checkpoint(str(tiny(vocab_size=VOCAB + 16)))
    ours, theirs = (AutoTokenizer.from_pretrained(each).get_vocab() for each in (folder, target.folder))
    shared = sorted(ours.keys() & theirs.keys(), key=theirs.get)
    lacking = next(piece for piece in sorted(theirs) if len(piece) == 2 and piece not in ours)
    moved = [piece for piece in shared if ours[piece] != theirs[piece]]
    assert len(moved) > 5

    model = load(open_draft(str(folder), target))
    logits = in_one_pass(model, [theirs[piece] for piece in (*moved, lacking)])

    truth = true_logits(folder, [ours[piece] for piece in (*moved, lacking[1])])
    columns = [theirs[piece] for piece in shared]
    assert model.vocab_size == VOCAB + 16
    assert relative_error(logits[:, columns], truth[:, [ours[piece] for piece in shared]]) < 1e-4
    assert (np.delete(logits, columns, axis=1) == UNPROPOSED).all()


def test_a_target_drafts_for_itself_in_four_bits(tiny):
    draft = open_draft("self", open_checkpoint(str(tiny())))
    model = native(draft, draft_form(draft, "auto"))

    assert (draft.method, model.quantization) == ("self", "int4")
    assert 0.01 < relative_error(in_one_pass(model, prompt(20)), true_logits(tiny(), prompt(20))) < 0.4


@pytest.mark.parametrize("content", ["[1, 2", '{"a": 1}', "[1, 320]", "[1.5]", "[]", None])
def test_a_wrong_list_of_tokens_is_refused_by_its_name(content, tiny, tmp_path):
    if content is not None:
        (tmp_path / "tokens.json").write_text(content)
    with pytest.raises(StartupError, match=r"tokens\.json"):
        open_draft(str(tiny()), None, trim=tmp_path / "tokens.json")


def test_an_empty_token_map_is_refused_by_its_name(tiny, tmp_path):
    (path := tmp_path / "tokens.pt").touch()  # torch's error for this has no text
    with pytest.raises(StartupError, match=r"cannot read .*tokens\.pt: \w"):
        open_draft(str(tiny()), None, trim=path)

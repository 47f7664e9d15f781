"""What transformers says the answer is."""

import torch
from transformers import AutoModelForCausalLM


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()


def greedy(model, prompt, max_tokens):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, pad_token_id=0
    )
    return tuple(output[0, len(prompt) :].tolist())


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]

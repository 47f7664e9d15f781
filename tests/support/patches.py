"""Changes that a test makes inside a worker's process."""

import time

from specpool.engine.native.model import NativeModel
from specpool.target import verifier


def slow_passes():
    """Keeps a tiny model's requests running long enough for a test to interfere."""
    forward = NativeModel.forward

    def slow(self, segments):
        time.sleep(0.01)
        return forward(self, segments)

    NativeModel.forward = slow


def lenient_acceptance():
    """A broken rule: a guess stands whenever the target finds it plausible."""
    honest = verifier.next_token

    def lenient(sampler, logits, tokens, guess):
        plausible = guess is not None and logits[guess] > logits.max() - 3
        return guess if plausible else honest(sampler, logits, tokens, guess)

    verifier.next_token = lenient

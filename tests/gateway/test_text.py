import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from specpool.gateway.text import Detokenizer, StopScanner

TEXT = "a b 你好，世界 👩‍👩‍👧 a  b 🇯🇵 naïve ก็ \ufffd a"  # noqa: RUF001


def byte_fallback():
    """Decodes as Llama 2's and Mistral's tokenizers do: it drops a leading space, and spells rare text in bytes."""
    pieces = ["▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def byte_level():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
def test_chinese_and_emoji_stream_as_whole_characters_after_any_prompt(make):
    backend = make()
    tokens = backend.encode(TEXT).ids
    for split in range(len(tokens)):
        before = backend.decode(tokens[:split])
        if not before.endswith("\ufffd"):  # the prompt ends between two characters
            detokenizer = Detokenizer(backend.decode, tokens[:split])
            pieces = [detokenizer.push(token) for token in tokens[split:]]
            assert before + "".join(pieces) == TEXT
            assert detokenizer.flush() == ""


def test_an_answer_cut_inside_a_character_ends_with_a_replacement():
    backend = byte_level()
    detokenizer = Detokenizer(backend.decode, [])
    assert [detokenizer.push(token) for token in backend.encode("a🦊").ids[:2]] == ["a", ""]
    assert detokenizer.flush() == "\ufffd"


@pytest.mark.parametrize("stops", [["aab"], ["abab", "bb"], ["ba", "aaa"]])
def test_the_scanner_cuts_where_a_search_of_the_whole_text_would(stops):
    for letters in itertools.product("abc", repeat=7):
        text, scanner = "".join(letters), StopScanner(stops)
        passed = "".join(map(scanner.push, text)) + scanner.flush()
        seen = next((text[:end] for end in range(8) if any(stop in text[:end] for stop in stops)), None)
        assert scanner.stopped == (seen is not None)
        assert passed == (seen[: min(seen.index(stop) for stop in stops if stop in seen)] if seen else text)


@pytest.mark.parametrize("seed", range(5))
def test_long_runs_of_broken_bytes_or_silent_tokens_keep_the_window_short_and_the_text_right(seed):
    backend, chance, lengths = byte_level(), random.Random(seed), []
    pieces = [*backend.encode("🦊", add_special_tokens=False).ids, 1]
    tokens = [token for _ in range(20) for token in [chance.choice(pieces)] * chance.choice([1, 200]) + pieces[:-1]]
    detokenizer = Detokenizer(lambda window: lengths.append(len(window)) or backend.decode(window), [])
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == backend.decode(tokens)
    assert max(lengths) < 60

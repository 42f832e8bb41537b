import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from stages.chat.stop_strings import StopStrings
from stages.model_files.folders import load_tokenizer


def byte_fallback():
    """As Llama 2's: a run of byte tokens decodes whole or not at all, and the first space is stripped."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256, "b.": 257}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def lengths(tokenizer, strings, tokens):
    """As the built-in sampler finds it, token by token, and as it is found in a finished response."""
    stop, tokens = StopStrings(tokenizer, strings), np.array(tokens)
    return next((n for n in range(1, len(tokens) + 1) if stop.ends(tokens[:n])), None), stop.length(tokens)


@pytest.mark.parametrize(
    ("strings", "kept", "rest"),
    [
        (["</answer>"], "a</ans</answer>", "b</answer>"),
        (["late", "x"], "ax", "late"),
        (["。", "終わり"], "これで終わり", "。"),
        (["\n\n"], "a\nb\n\n", "\n"),
        ([r"\n\n"], "a\\n\\nb\n\n", "c"),
        ([r"\\newpage"], "\newpage\\newpage", "c"),
        (["<turn>"], "a<turn>", "user"),
        (["end"], "the end", ""),
    ],
)
def test_a_response_ends_with_the_first_string_that_it_completes(strings, kept, rest):
    tokenizer = load_tokenizer("random:llama")
    assert lengths(tokenizer, strings, tokenizer.encode(kept + rest)) == (len(tokenizer.encode(kept)),) * 2


@pytest.mark.parametrize(
    ("strings", "tokens", "length"),
    [
        (["\n"], [*"🙂🙂\n".encode(), 256], 9),
        ([" a"], [257, 256, 256], 2),
        (["ab"], [257, 256, 257, 256], 3),  # the token goes on past the string, and is kept whole
        (["ab"], [256, 999, 257, 256], 3),  # a padding id has no text
        (["c"], [256, 257], None),
    ],
)
def test_with_pieces_of_words_and_of_characters(strings, tokens, length):
    assert lengths(byte_fallback(), strings, tokens) == (length, length)

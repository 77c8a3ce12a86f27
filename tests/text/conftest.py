import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from paceline.tokenizers import get_tokenizer


@pytest.fixture(scope="session")
def smollm_tokenizer(smollm):
    return get_tokenizer(smollm)


def write_sentencepiece_style(folder, metaspace=False):
    """A small tokenizer built like Llama 2's: spaces as U+2581, and a token for every byte."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "é", "▁a", "ab", "▁▁"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(tokens[:3])
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        stages = [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()]
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        stages.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(stages)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def small_folder(tmp_path):
    return write_sentencepiece_style(tmp_path)


@pytest.fixture(scope="session", params=["byte level", "strip", "metaspace"])
def any_tokenizer(request, smollm_tokenizer, tmp_path_factory):
    if request.param == "byte level":
        return smollm_tokenizer
    folder = tmp_path_factory.mktemp("tokenizer")
    return get_tokenizer(write_sentencepiece_style(folder, request.param == "metaspace"))

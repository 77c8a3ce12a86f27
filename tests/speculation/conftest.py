import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.speculation import heads
from tests.speculation.block_heads import FULL, SLIDING, RandomBlockHead
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A random Llama with enough layers for EAGLE-3, and a tokenizer of a few hundred ids."""
    folder = write_tiny_model(
        tmp_path_factory.mktemp("target"),
        "llama",
        dtype=torch.float32,
        hidden_size=heads.HIDDEN,
        intermediate_size=heads.INNER,
        num_hidden_layers=heads.LAYERS,
        num_attention_heads=heads.HEADS,
    )
    return write_tiny_tokenizer(folder)


@pytest.fixture(scope="session")
def sibling(target, tmp_path_factory):
    """The target with noise on its weights: as a drafter it is often right, and often wrong."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("drafts") / "sibling")
    generator, path = torch.Generator().manual_seed(0), folder / "model.safetensors"
    tensors = {
        name: tensor * (1 + 0.03 * torch.randn(tensor.shape, generator=generator))
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def speculations(sibling, tmp_path_factory):
    """A `speculative_config` for each method, with a fixed length so that drafts are certain."""
    folder = tmp_path_factory.mktemp("heads")
    third = heads.RandomHead("eagle3", draft_vocab_size=heads.DRAFT_VOCAB)
    spark = RandomBlockHead("dspark", kinds=[SLIDING, FULL], draft_vocab_size=heads.DRAFT_VOCAB)
    drafters = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "suffix": {},
        "draft_model": {"model": str(sibling)},
        "eagle": {"model": heads.RandomHead("eagle").write(folder / "first")},
        "eagle3": {"model": third.write(folder / "third")},
        "dflash": {"model": RandomBlockHead("dflash").write(folder / "flash")},
        "dspark": {"model": spark.write(folder / "spark", "speculators")},
    }
    fixed = {"num_speculative_tokens": 3, "adaptive": False}
    return {method: {"method": method, **keys, **fixed} for method, keys in drafters.items()}

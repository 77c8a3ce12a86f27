import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.exceptions import ConfigError, ModelLoadError, ValidationError
from tests.training.support import load_singly, scores, scores_of, start, tensors_of, trained

PART = "model-rank-0-part-{}.safetensors"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """The model without its weights."""
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_llama, tmp_path / "saved", ignore=weights)


def test_a_saved_state_has_the_checkpoints_tensors_and_gives_its_scores(tiny_llama, folder):
    with start(tiny_llama) as llm:
        llm.llm_engine.engine_core.save_sharded_state(path=folder, pattern=None, max_size=100_000)
        expected = scores(llm)
        with pytest.raises(ValidationError, match="exists"):
            llm.llm_engine.save_sharded_state(folder)
        with pytest.raises(ValidationError, match="cannot be saved"):
            llm.llm_engine.save_sharded_state(folder / "config.json")
        with pytest.raises(ValidationError, match="pattern"):
            llm.llm_engine.save_sharded_state(folder, pattern="{part}.safetensors")
    parts = [*map(load_file, folder.glob("*.safetensors"))]
    assert len(parts) > 2
    assert all(len(part) == 1 or sum(t.nbytes for t in part.values()) <= 100_000 for part in parts)
    saved = {name: tensor for part in parts for name, tensor in part.items()}
    torch.testing.assert_close(saved, tensors_of(tiny_llama), rtol=0, atol=0)
    assert scores_of(folder, load_format="sharded_state") == expected
    (folder / PART.format(1)).unlink()
    with pytest.raises(ModelLoadError, match=PART.format(1)):
        start(folder, load_format="sharded_state")


def test_the_stored_format_stays_readable_and_vllms_is_refused(tiny_llama, folder):
    with pytest.raises(ModelLoadError, match="Call save_sharded_state"):
        start(folder, load_format="sharded_state")
    save_file(tensors_of(tiny_llama), folder / PART.format(0))
    with pytest.raises(ModelLoadError, match="not saved by paceline"):
        start(folder, load_format="sharded_state")
    save_file(tensors_of(tiny_llama), folder / PART.format(0), {"paceline.parts": "1"})
    assert scores_of(folder, load_format="sharded_state") == scores_of(tiny_llama)
    with pytest.raises(ConfigError, match="no sharded_state"):
        start(folder, load_format="sharded_state", model_impl="transformers")


@pytest.mark.parametrize("cause", ["an update", "collective_rpc", "model.safetensors", "dummy"])
def test_weights_that_differ_from_the_checkpoint_are_not_saved(tiny_llama, tmp_path, cause):
    model, others = shutil.copytree(tiny_llama, tmp_path / "model"), trained(tensors_of(tiny_llama))
    with start(model, load_format="dummy" if cause == "dummy" else "auto") as llm:
        if cause == "an update":
            load_singly(llm, others)
        elif cause == "collective_rpc":
            llm.collective_rpc(lambda worker: None)
        else:
            save_file(others, model / "model.safetensors")
        with pytest.raises(ValidationError, match=cause):
            llm.llm_engine.save_sharded_state(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_stray_tensor_of_an_unread_type_is_refused_by_its_type(tiny_llama, folder, tmp_path):
    stray = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(2, dtype=torch.int16)}
    save_file(tensors_of(tiny_llama) | stray, folder / "model.safetensors")
    with start(folder) as llm, pytest.raises(ModelLoadError, match="type I16"):
        llm.llm_engine.save_sharded_state(tmp_path / "parts")

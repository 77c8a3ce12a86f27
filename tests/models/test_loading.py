import json
import math
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ModelLoadError
from paceline.models.loading.weight_files import list_file

WEIGHTS, UP = "model.safetensors", "model.layers.1.mlp.up_proj.weight"
PICKLE = "pytorch_model.bin"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def top_logprobs(folder, **options):
    with LLM(str(folder), skip_tokenizer_init=True, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
        [result] = llm.generate({"prompt_token_ids": [3, 4, 5]}, params, use_tqdm=False)
    return {token: entry.logprob for token, entry in result.outputs[0].logprobs[0].items()}


def with_tensors(changes):
    def edit(folder):
        tensors = load_file(folder / WEIGHTS) | changes
        kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / WEIGHTS)

    return edit


def with_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def with_weights_file(rewrite):
    return lambda folder: (folder / WEIGHTS).write_bytes(rewrite((folder / WEIGHTS).read_bytes()))


def with_header(rewrite):
    def edit(data):
        end = 8 + int.from_bytes(data[:8], "little")
        text = rewrite(data[8:end])
        return len(text).to_bytes(8, "little") + text + data[end:]

    return with_weights_file(edit)


def header_of_lists(text):
    header = json.loads(text)
    header[UP] = [header[UP][field] for field in ("dtype", "shape", "data_offsets")]
    return json.dumps(header).encode()


def with_index(shard):
    def edit(folder):
        (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {UP: shard}}))

    return edit


FAULTS = {
    f"{UP} is missing": with_tensors({UP: None}),
    r"BF16 \[3, 3\].*shape \[328, 192\]": with_tensors({UP: torch.ones(3, 3).bfloat16()}),
    "is I8": with_tensors({UP: torch.ones(328, 192, dtype=torch.int8)}),
    "safetensors is truncated": with_weights_file(lambda data: data[:-100]),
    f"does not name the fields of {UP}": with_header(header_of_lists),
    "git lfs pull": with_weights_file(lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "no weights: no model.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    "model.bin is.* damaged": lambda folder: (folder / WEIGHTS).rename(folder / PICKLE),
    "latent attention": with_config(model_type="minicpm3", kv_lora_rank=512),
    "recurrent layers": with_config(model_type="jamba", layer_types=["linear_attention"]),
    "encoder-decoder": with_config(model_type="t5", is_encoder_decoder=True),
    "part-2.safetensors": with_index("part-2.safetensors"),
    "in the model's folder": with_index(f"../{WEIGHTS}"),
    "unsupported architecture.*'unheard_of'": with_config(model_type="unheard_of"),
    "LlamaForTokenClassification": with_config(architectures=["LlamaForTokenClassification"]),
    "layer_types": with_config(model_type="mistral", architectures=None, layer_types=["wide"]),
    "num_key_value_heads": with_config(num_key_value_heads=4),
    "hidden_size": with_config(hidden_size="wide"),
    "hidden_act": with_config(hidden_act="relu"),
    "spiral": with_config(rope_parameters={"rope_type": "spiral"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_explained(folder, message):
    FAULTS[message](folder)
    with pytest.raises(ModelLoadError, match=message):
        top_logprobs(folder)


def test_spare_tensors_are_noted_and_stray_files_ignored(folder, caplog):
    expected = top_logprobs(folder)
    with_tensors({"model.layers.2.mlp.up_proj.weight": torch.ones(2)})(folder)
    (folder / "consolidated.safetensors").write_bytes(b"not read")
    assert top_logprobs(folder) == expected
    assert "model.layers.2.mlp.up_proj.weight" in caplog.text


def test_a_config_saved_on_windows_reads_the_same(folder):
    expected, path = top_logprobs(folder), folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert top_logprobs(folder) == expected


def test_a_folder_of_links_under_a_name_with_spaces_and_accents(folder):
    links = folder.parent / "mes modèles" / "n° 1 [copie]"
    links.mkdir(parents=True)
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    assert top_logprobs(links) == top_logprobs(folder)


def test_tensors_at_odd_offsets_load(folder):
    """Early writers did not pad the header."""
    expected = top_logprobs(folder)
    with_header(lambda text: text + b" ")(folder)
    assert top_logprobs(folder) == expected


def test_tensors_of_every_type_and_shape_read_as_they_were_saved(tmp_path):
    floats = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)
    saved = {
        f"{dtype} {shape}": torch.arange(1, math.prod(shape) + 1).reshape(shape).to(dtype)
        for dtype in (*floats, torch.int8, torch.int32, torch.int64)
        for shape in [(), (0, 3), (7,), (5, 3), (3, 4, 5)]
    }
    save_file(saved, tmp_path / WEIGHTS, metadata={"format": "pt"})
    entries = list_file(tmp_path / WEIGHTS)
    assert entries.keys() == saved.keys()
    for name, whole in saved.items():
        entries[name].read().fill_(0)  # must not reach the file
        for window in [(), (slice(1, 3), slice(2, 4))[: whole.ndim]]:
            part = entries[name].read(*window)
            assert part.dtype == whole.dtype and part.double().equal(whole[window].double())


def test_a_file_cut_short_while_it_loads_is_explained(folder):
    entries = list_file(folder / WEIGHTS)
    with_weights_file(lambda data: data[:100])(folder)
    with pytest.raises(ModelLoadError, match="safetensors is truncated"):
        entries[UP].read()


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights_load(folder, is_zip):
    expected = top_logprobs(folder)
    torch.save(load_file(folder / WEIGHTS), folder / PICKLE, _use_new_zipfile_serialization=is_zip)
    (folder / WEIGHTS).unlink()
    try:
        torch.load(folder / PICKLE, weights_only=True)
    except pickle.UnpicklingError:  # PyTorch 2.16 has no safe reader for the old format
        assert not is_zip
        with pytest.raises(ModelLoadError, match=r"format from before PyTorch 1\.6"):
            top_logprobs(folder)
    else:
        assert top_logprobs(folder) == expected


def test_a_pickle_cannot_run_code(folder):
    class Touches:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    torch.save({UP: Touches()}, folder / PICKLE)
    with pytest.raises(ModelLoadError, match="could run code"):
        top_logprobs(folder, load_format="pt")
    assert not (folder / "ran").exists()


def test_dummy_weights_are_random_and_follow_the_seed(folder):
    (folder / WEIGHTS).unlink()
    first, again, other = (top_logprobs(folder, load_format="dummy", seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert len(set(first.values())) == 5

"""Weights that reach the device through staging buffers, and while kernels compile."""

import os
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from paceline import LLM
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.models.loading.checkpoint import Checkpoint, StoredCheckpoint
from paceline.platforms.ops import Ops
from paceline.platforms.staging import FileReader
from tests.models.test_families import CASES, write
from tests.training.support import OPTIONS, scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BUFFER_BYTES = 600_001  # several pieces, and no multiple of an element


class Immediate:
    """The event of a device whose copies have ended when they return."""

    def record(self):
        pass

    def synchronize(self):
        pass


@pytest.fixture(params=DEVICES)
def stored(request, tmp_path):
    is_gpu, buffers = request.param == "cuda", []
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "scalar": torch.tensor(3.0),
        "odd": torch.arange(7, dtype=torch.uint8),
        "matrix": torch.randn(1501, 1003, generator=generator).bfloat16(),
        "stack": torch.randn(5, 300, 700, generator=generator),
        "fp8": torch.randn(900, 1000, generator=generator).to(torch.float8_e4m3fn),
    }
    save_file(tensors, tmp_path / "model.safetensors")

    def new_buffer():
        buffers.append(torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=is_gpu))
        return buffers[-1]

    device = torch.empty(0, device=request.param).device
    checkpoint = StoredCheckpoint(ModelFiles(str(tmp_path)))
    checkpoint.file_reader = FileReader(
        device, new_buffer, torch.cuda.Event if is_gpu else Immediate
    )
    yield checkpoint, tensors, buffers
    checkpoint.file_reader.close()


def test_any_window_arrives_whole_through_two_buffers(stored):
    checkpoint, tensors, buffers = stored
    device, types = checkpoint.file_reader.device, ("BF16", "F32", "U8", "F8_E4M3")
    windows = [(name, ()) for name in tensors]
    windows += [("matrix", (slice(333, 1400), slice(None))), ("stack", (slice(3, 4),))]
    windows += [("matrix", (slice(None), slice(500, 1003))), ("matrix", (slice(9, 9),))]
    if device.type == "cuda":  # with the copies held up, a buffer refilled too early would show
        torch.cuda._sleep(200_000_000)
    windows.sort(key=lambda pair: pair != ("matrix", ()))
    read = [checkpoint.read(x, tuple(tensors[x].shape), device, types, w) for x, w in windows]
    for (name, window), tensor in zip(windows, read, strict=True):
        assert (tensor.device, tensor.dtype) == (device, tensors[name].dtype)
        assert torch.equal(tensor.cpu().float(), tensors[name][window].float()), (name, window)
    assert len(buffers) == 2


def test_a_file_that_is_cut_during_a_read_is_named(stored, tmp_path, monkeypatch):
    checkpoint, tensors, _ = stored
    reader = checkpoint.file_reader

    def cut_and_read(path, *rest, read=reader.read):
        os.truncate(path, rest[0] + 1_000_000)
        return read(path, *rest)

    monkeypatch.setattr(reader, "read", cut_and_read)
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated"):
        checkpoint.read("matrix", tuple(tensors["matrix"].shape), reader.device)


def scores_both_ways(folder, platform, monkeypatch):
    """With plain reads, and then as a GPU starts."""
    with monkeypatch.context() as plainly:
        plainly.setattr(Checkpoint, "reads_late", property(lambda _: False, lambda *_: None))
        plainly.setattr(FileReader, "least_bytes", 2**62)
        with LLM(folder, platform=platform, **OPTIONS) as llm:
            plain = scores(llm)
    monkeypatch.setattr(Ops, "compiles_in_background", True)
    monkeypatch.setattr(FileReader, "least_bytes", 1)
    with LLM(folder, platform=platform, **OPTIONS) as llm:
        return plain, scores(llm)


@pytest.mark.parametrize("case", ["qwen2", "gpt2"])
@pytest.mark.parametrize("platform", DEVICES)
def test_projections_that_are_read_late_give_the_same_scores(tmp_path, platform, case, monkeypatch):
    folder = str(write(tmp_path, case, max_shard_size="400KB"))
    plain, late = scores_both_ways(folder, platform, monkeypatch)
    assert plain == late


@pytest.mark.parametrize("platform", DEVICES)
def test_a_late_read_follows_the_callers_mode_and_stream(tmp_path, platform, monkeypatch):
    stream = torch.cuda.stream(torch.cuda.Stream()) if platform == "cuda" else nullcontext()
    folder = str(write(tmp_path, "qwen2"))
    with torch.inference_mode(), stream:
        plain, late = scores_both_ways(folder, platform, monkeypatch)
    assert plain == late


def test_a_file_that_is_cut_before_a_late_read_fails_the_start(tmp_path, monkeypatch):
    folder = write(tmp_path, "qwen2")

    def cut_and_read(*args, reading_late=Checkpoint.reading_late):
        os.truncate(folder / "model.safetensors", 1000)
        return reading_late(*args)

    monkeypatch.setattr(Ops, "compiles_in_background", True)
    monkeypatch.setattr(Checkpoint, "reading_late", cut_and_read)
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated"):
        LLM(str(folder), platform="cpu", **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_family_can_be_read_late(tmp_path, case, monkeypatch):
    plain, late = scores_both_ways(str(write(tmp_path, case)), "cpu", monkeypatch)
    assert plain == late


def test_a_projection_that_stayed_blank_would_fail_its_requests(tiny_llama, monkeypatch):
    monkeypatch.setattr(Ops, "compiles_in_background", True)
    monkeypatch.setattr(Checkpoint, "reading_late", lambda *_: nullcontext())
    with LLM(str(tiny_llama), platform="cpu", **OPTIONS) as llm:
        [result] = llm.generate({"prompt_token_ids": [5, 6, 7]}, use_tqdm=False)
    assert result.outputs[0].finish_reason == "error"

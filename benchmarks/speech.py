"""Transcribes synthesised speech with paceline, transformers and faster-whisper, in one run.

    python -m benchmarks.speech [--model openai/whisper-tiny] [--faster-whisper PYTHON]

Each engine runs in a process of its own, greedily, with the language given. Loading and a first
recording are not timed. The lines give the best speed, as a multiple of real time, and the words
that differ from what was said. It exits with 1 if paceline dropped or added any.

The speech comes from Piper and is kept in --folder, so that a machine without Piper can reuse it.
"""

import argparse
import asyncio
import difflib
import json
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

Transcribe = Callable[[Path], str]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--seconds", type=int, nargs="+", default=[10, 25, 300])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quantization", help="for paceline, such as int8")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "speech-bench"))
    parser.add_argument("--faster-whisper", metavar="PYTHON", help="with it, torch, transformers")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    args = parser.parse_args()
    paths = [args.folder / f"{seconds}.wav" for seconds in args.seconds]
    if args.engine:
        print(json.dumps(measure(ENGINES[args.engine](args), paths, args.repeats)))
        return 0

    from tests.speech.voice import words

    for seconds, path in zip(args.seconds, paths, strict=True):
        if not path.exists():
            synthesise(seconds, path)
    is_complete = True
    for name in ENGINES:
        python = args.faster_whisper if name.startswith("faster") else sys.executable
        if python is None:
            continue
        command = [python, "-m", "benchmarks.speech", *sys.argv[1:], "--engine", name]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
        for path, (took, text) in zip(paths, json.loads(output.splitlines()[-1]), strict=True):
            duration, said = len(read(path)) / 16_000, words(path.with_suffix(".txt").read_text())
            wrong, dropped, added = differences(said, words(text))
            is_complete &= name != "paceline" or not (dropped or added)
            print(
                f"{name:22}{duration:6.1f} s in {took:6.2f} s {duration / took:7.1f}x   "
                f"of {len(said)} words: {wrong} wrong, {dropped} dropped, {added} added",
                flush=True,
            )
    return int(not is_complete)


def measure(transcribe: Transcribe, paths: list[Path], repeats: int) -> list[tuple[float, str]]:
    def timed(path: Path) -> tuple[float, str]:
        start = time.perf_counter()
        text = transcribe(path)
        return time.perf_counter() - start, text

    transcribe(paths[0])
    return [min(timed(path) for _ in range(repeats)) for path in paths]


def with_paceline(args: argparse.Namespace) -> Transcribe:
    from paceline import AsyncLLM, EngineArgs

    options = {"platform": args.device, "quantization": args.quantization}
    llm, runner = (
        AsyncLLM(EngineArgs(args.model, disable_log_stats=True, **options)),
        asyncio.Runner(),
    )

    async def transcribe(path: Path) -> str:
        assert await llm.reset_prefix_cache()  # or the encoder would not run again
        return (await llm.transcribe(path, language="en")).text

    return lambda path: runner.run(transcribe(path))


def with_transformers(args: argparse.Namespace, in_batches: bool = False) -> Transcribe:
    """`generate` goes through a long recording in order. The pipeline batches overlapping parts."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor, pipeline

    dtype = torch.float32 if args.device == "cpu" else torch.float16  # the fastest on each
    settings = {"language": "en", "task": "transcribe", "num_beams": 1}
    if in_batches:
        options = {"chunk_length_s": 30, "batch_size": 16, "device": args.device, "dtype": dtype}
        recognise = pipeline("automatic-speech-recognition", args.model, **options)
        return lambda path: recognise(read(path), generate_kwargs=settings)["text"]
    processor = WhisperProcessor.from_pretrained(args.model)
    model = WhisperForConditionalGeneration.from_pretrained(args.model, dtype=dtype).to(args.device)

    def transcribe(path: Path) -> str:
        samples, options = read(path), {"return_attention_mask": True, "return_tensors": "pt"}
        if is_long := len(samples) > 30 * 16_000:
            options |= {"truncation": False, "padding": "longest"}
        inputs = processor(samples, sampling_rate=16_000, **options).to(args.device, dtype)
        ids = model.generate(**inputs, return_timestamps=is_long, **settings)
        return processor.batch_decode(ids, skip_special_tokens=True)[0]

    return transcribe


def with_faster_whisper(args: argparse.Namespace, kind: str = "auto") -> Transcribe:
    """The model is converted once, which needs transformers and torch beside it."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    folder = args.folder / f"ctranslate2-{Path(args.model).name}"
    if not folder.exists():
        TransformersConverter(args.model, copy_files=["tokenizer.json"]).convert(str(folder))
    model = WhisperModel(str(folder), args.device, compute_type=kind)

    def transcribe(path: Path) -> str:
        samples = read(path)
        options = {"without_timestamps": len(samples) <= 30 * 16_000, "temperature": 0}
        segments, _ = model.transcribe(samples, "en", beam_size=1, **options)
        return "".join(segment.text for segment in segments)

    return transcribe


ENGINES: dict[str, Callable[[argparse.Namespace], Transcribe]] = {
    "paceline": with_paceline,
    "transformers": with_transformers,
    "transformers, batched": lambda args: with_transformers(args, in_batches=True),
    "faster-whisper": lambda args: with_faster_whisper(
        args, "float32" if args.device == "cpu" else "float16"
    ),
    "faster-whisper, int8": lambda args: with_faster_whisper(args, "int8"),
}


def synthesise(seconds: int, path: Path) -> None:
    from tests.speech.voice import RATE, encode, read_aloud, sentence

    said = [sentence(0)]
    while len(read_aloud(said)) < seconds * RATE:
        said.append(sentence(len(said)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".txt").write_text(" ".join(said))
    path.write_bytes(encode(read_aloud(said), new_rate=16_000))


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


def differences(said: list[str], heard: list[str]) -> tuple[int, int, int]:
    """How many words were replaced, dropped and added."""
    edits = difflib.SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
    sizes = [(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal"]
    wrong = sum(map(min, sizes))
    return wrong, sum(old for old, _ in sizes) - wrong, sum(new for _, new in sizes) - wrong


if __name__ == "__main__":
    sys.exit(main())

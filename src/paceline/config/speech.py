"""`SpeechConfig`: what a Whisper model's files say of its encoder's input."""

from dataclasses import dataclass

from paceline.config.args import EngineArgs
from paceline.config.model import ModelConfig
from paceline.exceptions import ConfigError

RATE = 16_000  # samples a second
HOP = 160  # samples from one frame of the spectrogram to the next
FRAMES_PER_ROW = 2  # of the encoder's result. A step of the timestamps is one row.

# What a caller's audio may be like.
MIN_RATE, MAX_RATE = 1_000, 384_000
MAX_CHANNELS = 8
LOUDEST = 1e6  # full scale is 1, but floats can hold anything


@dataclass(frozen=True)
class SpeechConfig:
    num_bands: int
    num_rows: int  # that the encoder gives for a window, however little of it is filled

    @property
    def num_frames(self) -> int:
        return FRAMES_PER_ROW * self.num_rows

    @property
    def window_samples(self) -> int:
        return HOP * self.num_frames


def read_speech(config: ModelConfig) -> SpeechConfig | None:
    if config.model_type != "whisper":
        return None
    rows = config.size("max_source_positions", 1500, least=config.context_length)
    return SpeechConfig(config.size("num_mel_bins", 80), rows)


def check_speech_options(args: EngineArgs) -> None:
    refused = {
        "speculative_config": args.speculates,
        "enable_lora": args.enable_lora,
        "tensor_parallel_size": args.tensor_parallel_size > 1,
        "pipeline_parallel_size": args.pipeline_parallel_size > 1,
        "skip_tokenizer_init": args.skip_tokenizer_init,
        "runner": args.runner == "pooling",
        "convert": args.convert in ("embed", "classify"),
    }
    for name in filter(refused.get, refused):
        raise ConfigError(f"{name} is not supported for Whisper models. Leave it out.")

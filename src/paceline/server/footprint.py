"""The most memory that a request may take in the server's process, which it reserves beforehand.

The figures are the sizes of CPython's objects, rounded up.
"""

from collections.abc import Sequence

from paceline.requests.media import PlacedMedia
from paceline.requests.request import Request
from paceline.sampling_params import SamplingParams
from paceline.server import limits
from paceline.server.errors import ApiError

_SEQUENCE_BYTES = 4096  # its state, its parser and its choice in the reply
_TOKEN_BYTES = 64  # an int, its places in lists, and its text
_SAMPLE_PROMPT_TOKEN_BYTES = 24  # a sample's copy of the prompt in the engine, and in its choice
_SCORE_BYTES = 16  # in `FlatLogprobs`, whose arrays keep some room to grow
_ARRIVING_POSITION_BYTES = 192  # a prompt's scores come in one message, as `TokenScores`
_TEXT_BYTES = 12  # a character, as a string, as JSON and in the socket's buffer
_FLOAT_BYTES = 64  # in a list, and as JSON
_WINDOW_BYTES = 6 * 2**20  # 30 seconds as samples, and as a spectrogram here and in the engine
_SPOKEN_SECOND_BYTES = 1024  # its part of the segments, and of the reply


def body_bytes(data: bytes | bytearray) -> int:
    """A JSON body once it is parsed, with the tokens of its text."""
    num_containers = data.count(b"[") + data.count(b"{")
    return _TEXT_BYTES * len(data) + _TOKEN_BYTES * data.count(b",") + 256 * num_containers


def media_bytes(placed: PlacedMedia) -> int:
    """The pixels, which are kept for a restart, and their copies on the way to the engine."""
    return 4 * placed.num_bytes


def form_bytes(data: bytes | bytearray) -> int:
    """The parser's copies of a form, and the decoder of its file."""
    return 3 * len(data) + 2**20


def transcription_bytes(num_windows: int, seconds: float) -> int:
    """So many windows are in the engine at once, while one more is being prepared."""
    return (num_windows + 2) * _WINDOW_BYTES + int(seconds * _SPOKEN_SECOND_BYTES)


def generation_bytes(requests: Sequence[Request], params: SamplingParams, echoed_chars: int) -> int:
    """The requests, one for each prompt, once every sample has reached `max_tokens`."""
    spec, n = requests[0].sequences[0].sampling, len(requests[0].sequences)
    prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
    output_tokens = n * sum(request.max_tokens for request in requests)
    num_scores = 0
    if spec.logprobs is not None:
        num_scores += output_tokens * (1 + spec.logprobs + len(spec.logprob_token_ids))
    if spec.prompt_logprobs is not None:
        num_scores += 3 * prompt_tokens * (1 + spec.prompt_logprobs)  # with the message's copies
    longest_stop = max(map(len, params.stop or ()), default=0)  # a sample holds back that much
    # One sample's tokens are not counted, or a chat without `max_tokens` would reserve a whole
    # context. While it runs, they are a small fraction of its KV cache, which is bounded.
    return (
        len(requests) * n * (_SEQUENCE_BYTES + 4 * longest_stop)
        + (prompt_tokens + output_tokens - requests[0].max_tokens) * _TOKEN_BYTES
        + prompt_tokens * n * _SAMPLE_PROMPT_TOKEN_BYTES
        + (prompt_tokens * _ARRIVING_POSITION_BYTES if spec.prompt_logprobs is not None else 0)
        + num_scores * _SCORE_BYTES
        + echoed_chars * n * _TEXT_BYTES
    )


def pooling_bytes(num_inputs: int, num_chars: int, size: int) -> int:
    """Inputs of so many characters in all, which each give `size` numbers."""
    return num_inputs * (_SEQUENCE_BYTES + size * _FLOAT_BYTES) + num_chars * _TOKEN_BYTES // 2


def token_vector_bytes(num_vectors: int, size: int) -> int:
    """They are float32 in the engine's message, in its copies and in the reply, or base64 there."""
    return num_vectors * (24 * size + 4 * _TOKEN_BYTES)


def check_prompt_scores(requests: Sequence[Request]) -> None:
    """Prompt logprobs cost the engine little time, and every sample's choice may repeat them."""
    sequences = requests[0].sequences
    if (num_top := sequences[0].sampling.prompt_logprobs) is None:
        return
    num_tokens = sum(len(request.prompt_token_ids) for request in requests)
    if (count := num_tokens * len(sequences) * (1 + num_top)) > limits.MAX_PROMPT_SCORES:
        raise ApiError(
            400,
            f"The request asks for {count:,} prompt logprobs, and the limit is "
            f"{limits.MAX_PROMPT_SCORES:,}. Ask for fewer per token, or send fewer prompts.",
            "prompt_logprobs",
        )

"""What the front end and the engine say to each other, in one process or across two.

Everything here has passed admission: ids are in the vocabulary and numbers are finite.
"""

import re
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace


class TranscriptRules(Struct, frozen=True, kw_only=True):
    """What a Whisper model may draw. See `sampling/transcripts.py`."""

    header: tuple[tuple[int, ...], ...]  # the choices at each first draw, which finish the prompt
    opening: tuple[int, ...]  # the part of the transcript that is in the prompt
    has_timestamps: bool
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]  # only as the transcript's first token
    end_of_text: int  # the ids before it are text
    first_timestamp: int  # the ids from it on are timestamps, in order
    latest_start: int  # of the first segment, in timestamps


class SamplingSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence picks its tokens and when it ends."""

    seed: int  # 0 <= seed < 2**64
    max_tokens: int  # at least 1; the prompt plus these is at most max_model_len + 1
    temperature: float = 0.0  # 0 is greedy; otherwise at least 0.01
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    eos_token_ids: tuple[int, ...] = ()  # end the sequence with no stop_reason
    stop_token_ids: tuple[int, ...] = ()
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()  # none is empty
    logprobs: int | None = None  # how many top tokens to report; never -1
    logprob_token_ids: tuple[int, ...] = ()  # reported in place of the top tokens
    prompt_logprobs: int | None = None
    extra_args: dict[str, Any] | None = None  # for custom logits processors
    transcript: TranscriptRules | None = None
    replay: tuple[int, ...] = ()  # the output, given in advance; it has max_tokens or more


class GrammarSpec(Struct, frozen=True, omit_defaults=True):
    """All that a compiled grammar depends on, so it is also the key of their cache."""

    form: Literal["json", "regex", "choice", "gbnf", "lark", "structural_tag"]
    source: str  # JSON text, for json, choice and structural_tag
    whitespace: str | None = None  # a regex for what may stand between the parts of a JSON value
    closed_objects: bool | None = None  # `disable_additional_properties`, or None for the default
    any_spelling: bool = False  # fixed text may be cut into tokens in any way
    may_fall_back: bool = True

    @property
    def noun(self) -> str:
        nouns = {"json": "JSON schema", "gbnf": "GBNF grammar", "lark": "Lark grammar"}
        return nouns.get(self.form, self.form.replace("_", " "))


def grammar_form(source: str) -> Literal["gbnf", "lark"]:
    """A Lark grammar may hold "::=" in a string, but not after a rule's name."""
    return "gbnf" if re.search(r"(?m)^[ \t]*+[\w-]++[ \t]*+::=", source) else "lark"


class ReasoningSpec(Struct, frozen=True):
    start: str
    end: str
    forced_end: str  # written when the budget is spent; it ends with `end`
    phase: Literal["before", "inside", "after"]  # where the prompt leaves reasoning
    num_tokens: int  # of open reasoning, in the prompt
    budget: int | None
    is_constrained: bool  # whether a grammar governs the reasoning too
    lead: str = ""  # forced after `end`, before the grammar begins
    may_hold_calls: bool = False  # if so, and the grammar allows no text, it may end inside


class TokenMask(NamedTuple):
    """The tokens that one draw may pick. It has min_tokens and allowed_token_ids worked in."""

    bitmask: bytes  # a row for `Ops.mask_logits`
    is_forced: bool  # then no ban applies


class AdapterSpec(Struct, frozen=True, array_like=True):
    """One version of a LoRA adapter. Only equal specs share a slot, or cached prefixes."""

    name: str
    config_path: str
    weights_path: str
    version: str  # a digest of both files' content
    stamp: str  # from `stat`: while this is unchanged, the digest need not be computed again


class PoolingSpec(Struct, frozen=True, omit_defaults=True):
    """A sequence with one of these ends at its first draw, with a vector and no real token."""

    dimensions: int | None = None
    use_activation: bool = False
    token_types: tuple[int, ...] = ()  # one for each token, or none if all are 0
    num_unpooled: int = 0  # leading tokens that are left out of the pooled vector
    tokens_per_vector: int = 0  # if set, each run of so many tokens gives a vector: their mean


class Media(Struct, frozen=True):
    """One image, video or recording of a prompt, ready for the model's encoder.

    Within its span, the positions that hold the family's placeholder id take the encoder's rows
    in order. Other ids there, such as row breaks and timestamps, stay text.
    """

    kind: Literal["image", "video", "audio"]
    digest: bytes  # BLAKE2 of the kind, shape, data and whatever else the model reads
    start: int  # the span is the prompt's positions from `start` up to `start + length`
    length: int
    shape: tuple[int, ...]  # frames or tiles, height, width, 3; for audio: frames, bands
    data: bytes  # uint8 pixels, already resized and cut; for audio, a float32 spectrogram
    frame_seconds: float = 0.0  # video: the time from one of these frames to the next

    @property
    def end(self) -> int:
        return self.start + self.length


class EngineRequest(Struct, kw_only=True, omit_defaults=True):
    """One sequence. The front end turns `n` samples into `n` of these."""

    request_id: str  # unique among the engine's open requests
    prompt_token_ids: list[int]
    sampling: SamplingSpec
    priority: int = 0  # lower runs first, under the priority policy
    cache_salt: str | None = None
    grammar: GrammarSpec | None = None
    reasoning: ReasoningSpec | None = None
    adapter: AdapterSpec | None = None
    pooling: PoolingSpec | None = None
    replica: int | None = None  # among joined replicas; None leaves it to the router
    output_token_ids: tuple[int, ...] = ()  # drawn by an earlier engine; fewer than max_tokens
    media: tuple[Media, ...] = ()  # in the prompt's order; their spans do not overlap


class TokenScores(Struct, array_like=True, gc=False):
    """Scores at one position: the token that stands there, then the others asked for.

    The first token may appear again among the others. Values can be minus infinity.
    """

    token_ids: bytes  # int32
    values: bytes  # float32
    ranks: bytes  # int32


class FirstTokenInfo(Struct, array_like=True):
    """What is known once a prompt has been processed."""

    num_cached_tokens: int
    scheduled_time: float  # time.monotonic() when the request left the queue
    prompt_scores: list[TokenScores] | None  # one per prompt token but the first


class RequestUpdate(Struct, array_like=True, gc=False):
    """What one step added to one sequence. Aborted sequences get no last update."""

    request_id: str
    token_ids: list[int]  # empty only when finish_reason is "error"
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: int | str | None = None  # the stop token's id, or what the error was
    scores: list[TokenScores] | None = None  # one per token
    first: FirstTokenInfo | None = None  # on a sequence's first update only
    pooled: bytes | None = None  # float32 values


class MemoryNeed(Struct, frozen=True, tag=True, array_like=True):
    """What a model needs before it is loaded. Shares are of one device's memory."""

    devices: tuple[str, ...]
    share: float | None  # an estimate. None: such a device serves one process at a time.
    overhead: float  # the part of `share` that gpu_memory_utilization does not count
    default_share: float  # the platform's gpu_memory_utilization
    grows: bool  # whether it has a use for more
    max_model_len: int


# Of a stripe or a snapshot: to host memory and back, then to the store on disk and back.
TRANSFER_KINDS = ("save", "load", "write", "read", "failed_write", "failed_read")


class EngineStats(Struct, array_like=True):
    """The load after a step. From `num_preemptions` on, all but the last count up."""

    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_step_tokens: int = 0
    num_preemptions: int = 0
    prefix_cache_queries: int = 0  # tokens
    prefix_cache_hits: int = 0  # tokens
    num_drafts: int = 0  # runs of draft tokens that were checked
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    accepted_by_position: list[int] = []  # empty without speculation
    num_restored_tokens: int = 0  # brought back from host memory or the store, for prefix hits
    transfers_by_kind: list[int] = []  # in the order of TRANSFER_KINDS; empty without offloading
    draft_length: int = 0  # the current one

    def __add__(self, other: "EngineStats") -> "EngineStats":
        total = EngineStats(*map(_total, astuple(self), astuple(other)))
        total.draft_length = max(self.draft_length, other.draft_length)
        return total

    def without_load(self) -> "EngineStats":
        gauges = "num_running num_waiting num_used_blocks num_step_tokens draft_length"
        return replace(self, **dict.fromkeys(gauges.split(), 0))


def _total(one: Any, other: Any) -> Any:
    if isinstance(one, int):
        return one + other
    return [a + b for a, b in zip_longest(one, other, fillvalue=0)]


class CacheGroup(Struct, frozen=True, array_like=True):
    """Layers whose blocks are freed at the same time. Each of its block tables serves a few."""

    window: int | None = None  # positions that a token may read, its own included; None for all
    num_tables: int = 1

    def first_needed(self, position: int) -> int:
        """The earliest position that the tokens from `position` on may read."""
        return 0 if self.window is None else max(position + 1 - self.window, 0)

    def blocks_to_run(self, num_blocks: int, block_size: int, step_tokens: int) -> int:
        """How many of a sequence's `num_blocks` one table must hold at once for it to run well."""
        if self.window is None:
            return num_blocks
        behind, chunk = self.window - 1, min(self.window, step_tokens)
        return min(num_blocks, -(-behind // block_size) + 1 + -(-chunk // block_size))


class MediaLimits(Struct, frozen=True, kw_only=True):
    """What an engine's encoders take, and the store that keeps their rows."""

    kinds: tuple[str, ...]
    num_pages: int
    page_size: int  # in rows
    max_length: int  # of one item's span
    max_frame_rows: int  # placeholders for one image, tile or frame
    is_two_way: bool = False  # a span's tokens see each other, so no chunk may end inside one
    # For cross-attention: each item has so many rows, which every token of its sequence reads.
    context_rows: int = 0


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What an engine settled on at start-up."""

    platform: str
    device: str  # in words, for people
    uses_host: bool = False  # whether the device is the host's own processor
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int  # the cache's size, in blocks that hold all layers
    kv_cache_bytes: int
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    num_state_blocks: int = 0  # for recurrent layers; their memory counts in `kv_cache_bytes`
    # With offloading, the blocks in host memory: those of one block table, then any state blocks.
    host_blocks: tuple[int, ...] = ()
    has_store: bool = False
    num_adapter_slots: int = 0
    num_replicas: int = 1  # that share their experts; the sizes here are those of each
    whole_prompts: bool = False  # a prompt is computed in one step, with nothing from the cache
    weight_bytes: int = 0  # the device memory that loading took
    attention_backend: str = ""
    cudagraph_mode: str = "NONE"  # after any downgrade
    plain_ops: list[str] = []  # those that have no kernel on this platform
    media: MediaLimits | None = None
    why_no_media: str = ""  # a sentence, if the model has an encoder that this engine does not run

    @property
    def cache_options(self) -> dict[str, Any]:
        """The options that give a later engine a cache of this size, with no profile run."""
        audio_blocks = self.media.num_pages if self.media and self.media.context_rows else 0
        options = {"num_gpu_blocks_override": self.num_blocks + audio_blocks}
        if self.num_state_blocks:  # they take what the KV blocks leave of these bytes
            options["kv_cache_memory_bytes"] = self.kv_cache_bytes
        return options

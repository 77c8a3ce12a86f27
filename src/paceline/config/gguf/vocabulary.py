"""A GGUF file's tokenizer, as the contents of tokenizer.json and tokenizer_config.json."""

from typing import Any, NamedTuple

from paceline.config.gguf.header import Header
from paceline.exceptions import ModelLoadError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # of `token_type`
_SPACE = "▁"  # SentencePiece's mark for a space

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = (
    rf"{_ENDINGS}|{_BEFORE}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)


def _words(digits: str) -> str:
    return rf"{_ENDINGS}|{_BEFORE}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """What a byte-level tokenizer does before it merges. A file holds only a name for it."""

    patterns: tuple[str, ...]  # applied in turn
    composes: bool = False  # whether text is first put into NFC
    keeps_words: bool = False  # whether a word that is in the vocabulary needs no merges
    adds_bos: bool = False  # unless the file says


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 refact granite-docling": _Splitting((_GPT2,)),  # `refact` as Granite 3.1 has it
        "olmo": _Splitting((_GPT2,), composes=True),
        "smollm starcoder": _Splitting((r"\p{N}", _GPT2)),
        "dbrx chatglm-bpe": _Splitting((_words(_THREE_DIGITS),)),
        "smaug-bpe glm4 glm5": _Splitting((_words(_THREE_DIGITS),), keeps_words=True),
        "llama3 llama-v3 llama-bpe lfm2": _Splitting(
            (_words(_THREE_DIGITS),), keeps_words=True, adds_bos=True
        ),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{N}"),), composes=True),
        "qwen35": _Splitting((_QWEN35,), composes=True),
        "tekken pixtral": _Splitting(
            (_cased_words("", r"\p{N}"),), keeps_words=True, adds_bos=True
        ),
        "gpt-4o": _Splitting((_cased_words(f"{_ENDINGS}?", _THREE_DIGITS),), keeps_words=True),
        "minimax-m2": _Splitting((_cased_words(f"{_ENDINGS}?", _THREE_DIGITS),), composes=True),
        "deepseek-v3": _Splitting((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3)),
    }.items()
    for name in names.split()
}
# A file states one end of text, where a model's generation_config.json lists several.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
_ENDS |= {"<end_of_turn>", "<eos>"}
_OWN_ENDS = {
    "deepseek2": {"<|user|>", "<|observation|>"},
    "gemma4": {"<turn|>", "<|tool_response>"},
    "glm4moe": {"<|user|>", "<|observation|>"},
    "gpt-oss": {"<|return|>", "<|call|>"},
    "phi3": {"<|end|>"},
}
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens: list[str] = self._get("tokens", [])
        self._types: list[int] = self._get("token_type") or [_NORMAL] * len(self._tokens)
        self._is_byte_level = self._get("model") == "gpt2"
        self._is_phi3 = header["general.architecture"] == "phi3"
        self._added = {
            index: token if self._is_byte_level else token.replace(" ", _SPACE)
            for index, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        }
        for index, token in self._added.items():
            self._tokens[index] = token

    def ending_ids(self) -> list[int]:
        ends = _ENDS | _OWN_ENDS.get(self._header["general.architecture"], set())
        stated = [self._get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        known = [index for index, token in self._added.items() if token in ends]
        return [index for index in dict.fromkeys(stated + known) if index is not None]

    def settings(self) -> dict[str, Any]:
        """The class is a generic one, so that nothing is changed by the model's type."""
        named = {f"{ours}_token": self._named(theirs) for ours, theirs in _NAMED_TOKENS.items()}
        keys = {"default": "tokenizer.chat_template"} | {
            name: f"tokenizer.chat_template.{name}"
            for name in self._header.get("tokenizer.chat_templates", [])
        }
        templates = {name: self._header.get(key) for name, key in keys.items()}
        return named | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates}

    def tokenizer(self) -> dict[str, Any]:
        if self._is_byte_level:
            pipeline, adds_bos = self._byte_level()
        elif self._get("model") in ("llama", "gemma4"):
            pipeline, adds_bos = self._sentence_piece(), True
        else:
            raise self._unknown("model")
        # Phi-3's markers take the white space after them, which its files do not say.
        strips = self._is_phi3 and not self._is_byte_level
        added = [
            {"id": index, "content": token, "special": self._types[index] != _USER_DEFINED}
            | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
            | {"normalized": token.startswith(_SPACE), "lstrip": False, "single_word": False}
            for index, token in self._added.items()
        ]
        before = self._named("bos") if self._get("add_bos_token", adds_bos) else None
        after = self._named("eos") if self._get("add_eos_token") else None
        return pipeline | {"added_tokens": added, "post_processor": self._around(before, after)}

    def _byte_level(self) -> tuple[dict[str, Any], bool]:
        if (splitting := _SPLITTINGS.get(self._get("pre"))) is None:
            raise self._unknown("pre")
        splits = [
            {"type": "Split", "pattern": {"Regex": one}, "behavior": "Isolated", "invert": False}
            for one in splitting.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        to_bytes |= {"use_regex": False}
        return {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": self._model(ignore_merges=splitting.keeps_words),
            "decoder": to_bytes,
        }, splitting.adds_bos

    def _sentence_piece(self) -> dict[str, Any]:
        marks = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        spaces = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
        decoders: list[dict[str, Any]] = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
        pipeline: dict[str, Any] = {"normalizer": marks}
        if self._get("add_space_prefix", True):
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            first = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first"}
            pipeline = {"pre_tokenizer": first | {"split": False}}
            if self._is_phi3:  # it has a space after each marker too
                steps = [{"type": "Prepend", "prepend": _SPACE}, marks]
                pipeline = {"normalizer": {"type": "Sequence", "normalizers": steps}}
        model = self._model(byte_fallback=True, fuse_unk=True, unk_token=self._named("unknown"))
        return pipeline | {"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}

    def _model(self, **settings: Any) -> dict[str, Any]:
        ids = {token: index for index, token in enumerate(self._tokens)}
        if self._get("model") == "llama":
            merges: Any = self._merges_by_score(ids)
        else:
            merges = self._header["tokenizer.ggml.merges"]
        return {"type": "BPE", "vocab": ids, "merges": merges, **settings}

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the piece with the highest score."""
        scores = self._header["tokenizer.ggml.scores"]
        pieces = [index for index, kind in enumerate(self._types) if kind == _NORMAL]
        pieces.sort(key=scores.__getitem__, reverse=True)
        longest = 256  # the work grows with the square of a piece's length
        return [
            (token[:cut], token[cut:])
            for token in map(self._tokens.__getitem__, pieces)
            for cut in range(1, min(len(token), longest))
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _around(self, before: str | None, after: str | None) -> dict[str, Any]:
        def framed(text: str) -> list[dict[str, Any]]:
            first, last = (
                [{"SpecialToken": {"id": token, "type_id": 0}}] if token else []
                for token in (before, after)
            )
            return [*first, {"Sequence": {"id": text, "type_id": 0}}, *last]

        special = {
            token: {"id": token, "ids": [self._tokens.index(token)], "tokens": [token]}
            for token in filter(None, (before, after))
        }
        frames = {"single": framed("A"), "pair": framed("A") + framed("B")}
        return {"type": "TemplateProcessing", "special_tokens": special} | frames

    def _get(self, key: str, default: Any = None) -> Any:
        return self._header.get(f"tokenizer.ggml.{key}", default)

    def _named(self, name: str) -> str | None:
        index = self._get(f"{name}_token_id")
        return self._tokens[index] if index in range(len(self._tokens)) else None

    def _unknown(self, key: str) -> ModelLoadError:
        return ModelLoadError(
            f"{self._header.path} has a tokenizer that is not supported: tokenizer.ggml.{key} is "
            f"{str(self._get(key))[:40]!r}. Name the original model with the tokenizer option."
        )

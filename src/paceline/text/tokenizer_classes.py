"""What transformers' tokenizer classes know, and a model's files therefore leave out.

That is their default special tokens, the pipeline around a bare vocabulary, and the settings in
tokenizer_config.json that take precedence over tokenizer.json.
"""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError

_END = "<|endoftext|>"
_SENTENCE_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_TOKENS = _SENTENCE_TOKENS | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
# By the class's name, less "Tokenizer".
_DEFAULT_TOKENS = {
    "Bert": {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "Gemma": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoX": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "Llama": _SENTENCE_TOKENS,
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "Roberta": _ROBERTA_TOKENS,
    "XLMRoberta": _ROBERTA_TOKENS,
}
_MODEL_TYPES = {
    "Bert": ("bert",),
    "Gemma": ("gemma", "gemma2", "gemma3", "gemma3_text"),
    "GPT2": ("gpt2", "gpt_neo", "gptj", "opt", "phi", "codegen", "starcoder2"),
    "GPTNeoX": ("gpt_neox", "olmo", "olmoe"),
    "Qwen2": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    "Roberta": ("roberta",),
    "XLMRoberta": ("xlm-roberta",),
}
_BYTE_LEVEL = ("GPT2", "GPTNeoX", "Qwen2", "Roberta")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE = "▁"  # SentencePiece's mark for a space


def find_class(files: ModelFiles, config: dict[str, Any]) -> str | None:
    """The class that the files name, or else the usual one for the model's type."""
    model = files.read_json("config.json") if files.probe("config.json") else {}
    model_type = model.get("model_type")
    if not (named := config.get("tokenizer_class") or model.get("tokenizer_class")):
        return next((name for name, types in _MODEL_TYPES.items() if model_type in types), None)
    name = str(named).removesuffix("Fast").removesuffix("Tokenizer")
    # Many other families name Llama's class, and transformers takes their tokenizer.json as it is.
    return None if name == "Llama" and model_type not in (None, "llama") else name


def default_tokens(backend: Tokenizer, name: str | None) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}. One that the vocabulary lacks is left out."""
    defaults = _DEFAULT_TOKENS.get(name or "", {}).items()
    return {f"{key}_token": text for key, text in defaults if backend.token_to_id(text) is not None}


def build_from_vocabulary(files: ModelFiles, name: str | None) -> Tokenizer | None:
    """For a model with no tokenizer.json. None if the class or its files are not known."""
    if name not in ("Bert", *_BYTE_LEVEL):
        return None
    needed = ("vocab.txt",) if name == "Bert" else ("vocab.json", "merges.txt")
    if not all(map(files.probe, needed)):
        return None
    lines = (files.read_text(needed[-1]) or "").removesuffix("\n").split("\n")
    if name == "Bert":
        vocabulary = {token: index for index, token in enumerate(lines)}
        backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        return backend
    vocabulary = files.read_json("vocab.json")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and line[:8] != "#version"]
    try:
        backend = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise ModelLoadError(
            f"Cannot read {files.model}'s vocab.json and merges.txt ({error}). Restore them."
        ) from None
    backend.decoder = decoders.ByteLevel()
    if name in ("GPTNeoX", "Qwen2"):
        backend.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name != "Qwen2")]
    if name == "Qwen2":
        steps.insert(0, pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


def add_post_processor(
    backend: Tokenizer, name: str | None, config: dict[str, Any], tokens: dict[str, str]
) -> None:
    """The special tokens around a text, which a tokenizer.json would have stated."""
    with_ids: dict[str, Any] = {
        key: (token, backend.token_to_id(token)) for key, token in tokens.items()
    }
    if name in ("Bert", "Roberta") and {"sep_token", "cls_token"} <= with_ids.keys():
        kind = processors.BertProcessing if name == "Bert" else processors.RobertaProcessing
        backend.post_processor = kind(with_ids["sep_token"], with_ids["cls_token"])
        return
    added = {
        k: with_ids[k] for k in ("bos_token", "eos_token") if k in tokens and config.get(f"add_{k}")
    }
    before, after = ([tokens[key]] if key in added else [] for key in ("bos_token", "eos_token"))
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=list(added.values())
    )


def apply_settings(backend: Tokenizer, name: str | None, config: dict[str, Any]) -> None:
    """The settings that the class lets win over tokenizer.json, if they are stated."""
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    prefix_space = config.get("add_prefix_space")
    if name == "Bert" and isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        for key, attribute in (
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ):
            if isinstance(config.get(key), bool):
                setattr(normalizer, attribute, config[key])
    elif name == "Llama" and getattr(backend.model, "byte_fallback", False):
        if prefix_space is not None or "legacy" in config:
            _set_llama_spaces(backend, prefix_space is not False, bool(config.get("legacy")))
    elif name in (*_BYTE_LEVEL, "XLMRoberta") and isinstance(prefix_space, bool):
        first = backend.pre_tokenizer
        steps: Any = first if isinstance(first, pre_tokenizers.Sequence) else [first]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = prefix_space
            elif isinstance(step, pre_tokenizers.Metaspace):
                step.prepend_scheme = "always" if prefix_space else "never"


def _set_llama_spaces(backend: Tokenizer, prefix_space: bool, legacy: bool) -> None:
    """A text starts with a space. With `legacy`, so does each part after a special token."""
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix_space)

"""`model_config`, with those of vLLM's attributes that scripts read."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from paceline.config import EngineArgs
    from paceline.messages import EngineInfo

_OPTIONS = (
    *("model", "revision", "tokenizer_mode", "tokenizer_revision", "trust_remote_code", "seed"),
    *("quantization", "enforce_eager", "max_logprobs", "logprobs_mode", "skip_tokenizer_init"),
)


class ModelConfig(SimpleNamespace):
    """To set an attribute changes nothing in the engine."""

    def __init__(
        self, args: "EngineArgs", fields: dict[str, Any], info: "EngineInfo", pools: bool
    ) -> None:
        """`fields` are those of config.json, with the text model's at the top."""
        super().__init__(**{name: getattr(args, name) for name in _OPTIONS})
        self.tokenizer = args.tokenizer or args.model
        self.served_model_name = (args.served_model_name or [args.model])[0]
        self.max_model_len = info.max_model_len
        self.runner_type = "pooling" if pools else "generate"
        self.architectures = fields.get("architectures") or []
        self.hf_config = self.hf_text_config = SimpleNamespace(**fields)
        if labels := fields.get("id2label"):
            self.hf_config.id2label = {int(key): label for key, label in labels.items()}
        self._dtype = info.dtype

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self._dtype)
        return dtype

    def get_vocab_size(self) -> int:
        return int(self.hf_config.vocab_size)

    def get_hidden_size(self) -> int:
        return int(self.hf_config.hidden_size)

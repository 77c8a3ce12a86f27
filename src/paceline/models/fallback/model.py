"""Any other causal decoder: transformers computes all but attention, which uses our cache.

A step's tokens pass through the network as one sequence, each with its own position.
"""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from paceline.config import EngineArgs, ModelConfig, overrides, rope
from paceline.exceptions import ModelLoadError, install_command
from paceline.models.fallback.check import TOLERANCES, measure_error
from paceline.models.loading.checkpoint import Checkpoint
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch, LayerCache, Tensor

if TYPE_CHECKING:
    from paceline.models import ModelBuilder

logger = logging.getLogger(__name__)

_ATTENTION = "paceline"
_UNSUPPORTED_INPUTS = {"s_aux": "attention sinks", "position_bias": "a position bias"}


def find_in_transformers(config: ModelConfig, args: EngineArgs) -> "ModelBuilder":
    try:
        import transformers
    except ImportError:
        raise config.unsupported(
            f"It may run through transformers, after {install_command('transformers')}."
        ) from None
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    settings = _read_settings(transformers, config, args)
    logger.info("%s runs through transformers, which is slower than a built-in family.", args.model)

    def build(ops: Ops, checkpoint: Checkpoint, dtype: str, max_len: int) -> TransformersModel:
        _settle_longrope(settings.get_text_config(), max_len)
        network = _load(transformers, settings, config, args, getattr(torch, dtype))
        if ops.load_device.type == "cpu":  # a tensor that is mapped from a file changes with it
            for tensor in (*network.parameters(), *network.buffers()):
                tensor.data = tensor.data.clone()
        return TransformersModel(ops, network.to(ops.load_device).eval(), config, max_len)

    return build


def _hub_options(args: EngineArgs) -> dict[str, Any]:
    return {
        "revision": args.revision or "main",
        "cache_dir": args.download_dir,
        "trust_remote_code": args.trust_remote_code,
    }


def _read_settings(transformers: Any, config: ModelConfig, args: EngineArgs) -> Any:
    has_code = "AutoModelForCausalLM" in config.section("auto_map").fields
    is_known = config.model_type in transformers.CONFIG_MAPPING
    if has_code and not is_known and not args.trust_remote_code:
        raise config.unsupported("It brings its own code. To run that, set trust_remote_code.")
    if not is_known and not has_code:
        raise config.unsupported(
            f"transformers {transformers.__version__} does not know it either."
        )
    runs_own_code = has_code and args.trust_remote_code
    try:
        if runs_own_code:
            location, options = config.files.location, _hub_options(args)
            kind = type(transformers.AutoConfig.from_pretrained(location, **options))
        else:
            kind = transformers.CONFIG_MAPPING[config.model_type]
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            settings = _with_overrides(kind, config, args.hf_overrides or {})
    except Exception as error:
        raise ModelLoadError(f"transformers cannot read {args.model}'s config: {error}") from error
    if runs_own_code:
        return settings
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(settings), None)
    named = config.architectures
    if causal is None or (named and causal.__name__ not in named):
        raise config.unsupported("Choose a causal language model.")
    return settings


def _with_overrides(kind: Any, config: ModelConfig, changes: dict[str, Any]) -> Any:
    """The rotary overrides come last, since only a family's own class knows its old spellings."""
    settings = kind.from_dict(overrides.merge(config.files.read_json("config.json"), changes))
    text, changes = settings.get_text_config(), overrides.for_text(changes)
    if changes.keys().isdisjoint(rope.KEYS):
        return settings
    parameters = rope.override(getattr(text, "rope_parameters", None) or {}, vars(text), changes)
    # Some classes keep a copy of a parameter at the top, and prefer it.
    for name in vars(text).keys() & (changes | parameters).keys() - set(rope.SECTIONS):
        if name in rope.KEYS:
            setattr(text, name, (changes | parameters)[name])
    text.rope_parameters = parameters
    text.standardize_rope_params()
    return settings


def _settle_longrope(settings: Any, max_len: int) -> None:
    """transformers picks LongRoPE's factors by the step's longest sequence, for all in the step.

    As in the built-in families, an engine that allows long sequences uses the long ones throughout.
    """
    parameters = getattr(settings, "rope_parameters", None) or {}
    for layer in parameters.values() if rope.is_layered(parameters) else [parameters]:
        if layer and max_len > (layer.get(rope.ORIGINAL_LENGTH) or max_len):
            long = [name for name in layer if name.startswith("long_")]
            layer.update({name.replace("long_", "short_"): layer[name] for name in long})


def _load(
    transformers: Any, settings: Any, config: ModelConfig, args: EngineArgs, dtype: torch.dtype
) -> Any:
    auto = transformers.AutoModelForCausalLM
    options = {"dtype": dtype, "attn_implementation": _ATTENTION}
    try:
        if args.load_format == "dummy":
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(args.seed or 0)
                return auto.from_config(
                    settings, trust_remote_code=args.trust_remote_code, **options
                )
        network, report = auto.from_pretrained(
            config.files.location,
            config=settings,
            generation_config=transformers.GenerationConfig(),  # the front end reads the model's
            weights_only=True,
            use_kernels=False,  # transformers would fetch compiled code from the hub, and run it
            ignore_mismatched_sizes=True,  # so that they are reported, by name
            output_loading_info=True,
            **options,
            **_hub_options(args),
        )
    except (KeyError, NotImplementedError) as error:
        raise config.unsupported(f"Its attention cannot be replaced ({error!r}).") from error
    except (OSError, ValueError, ImportError) as error:
        raise ModelLoadError(f"transformers cannot load {args.model}: {error}") from error
    if faulty := sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]):
        raise ModelLoadError(
            f"The tensor {faulty[0]} is missing from {args.model}, or has the wrong shape. "
            "Download the model again, or check that its config.json belongs to its weights."
        )
    return network


class _Hook:
    """What one network's attention modules call. It holds no module, so there is no cycle."""

    attend: Callable[..., torch.Tensor] | None = None


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, T, dim], and returns [1, T, heads, dim]. Some callers use these names."""
    return module.paceline_hook.attend(module, query, key, value, attention_mask, options), None


class TransformersModel:
    is_recordable = False

    def __init__(self, ops: Ops, network: Any, config: ModelConfig, max_len: int) -> None:
        self._ops = ops
        self._network = network
        self._trunk = network.get_decoder()
        self._limits = config.vocab_size - 1, max_len - 1
        self._hook = _Hook()
        for module in network.modules():
            module.paceline_hook = self._hook
        self.attention_specs: list[AttentionSpec] = []

        def probe(module: Any, q: torch.Tensor, *others: Any) -> torch.Tensor:
            self.attention_specs.append(_describe(config, module, q, *others))
            return q.transpose(1, 2).contiguous()

        zeros = torch.zeros(2, dtype=torch.int64, device=ops.load_device)
        try:
            self._output_type = type(self._run(zeros, zeros, probe))
        except (AttributeError, TypeError, KeyError) as error:
            raise config.unsupported(f"Its attention cannot be replaced ({error!r}).") from error
        layers = network.config.get_text_config().num_hidden_layers
        if self._trunk is network or len(self.attention_specs) < layers:
            raise config.unsupported("Its layers do not all use transformers' attention interface.")
        self._check_against_plain_passes(config, max_len)

    def _check_against_plain_passes(self, config: ModelConfig, max_len: int) -> None:
        def step(*inputs: Any) -> torch.Tensor:
            return self._head(self._run(*inputs).last_hidden_state[0])

        network, specs = self._network, self.attention_specs
        try:
            error = measure_error(network, step, specs, config.vocab_size, max_len)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as cause:  # a network can fail in any way
            raise config.unsupported(f"It fails on a batch of sequences ({cause!r}).") from cause
        if math.isnan(error):
            raise ModelLoadError(
                f"{config.files.model} gives logits that are not finite in {network.dtype}. "
                "Try dtype bfloat16 or float32."
            )
        if error > TOLERANCES[network.dtype]:
            raise config.unsupported(
                f"In a batch, its logits are {error:.1%} off those of a plain forward pass. It may "
                "ignore position_ids, or use a mask or a state of its own."
            )

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        ops, layers = self._ops, zip(self.attention_specs, caches, strict=True)

        def attend(module: Any, *inputs: Any) -> torch.Tensor:
            (spec, cache), q = next(layers), inputs[0]
            qkv = torch.cat(inputs[:3], dim=1)[0].transpose(0, 1).flatten(1)
            out = ops.attention(ops.pack_activations(qkv), AttentionLayer(spec, None), cache, batch)
            return ops.to_torch(out).to(q.dtype).reshape(1, len(qkv), spec.num_heads, -1)

        # Clamped, because a dummy step's inputs are undefined.
        token_ids, positions = (
            ops.to_torch(values).long().clamp(0, limit)
            for values, limit in zip((batch.token_ids, batch.positions), self._limits, strict=True)
        )
        hidden = ops.pack_activations(self._run(token_ids, positions, attend).last_hidden_state[0])
        return hidden if keep is None else ops.take(hidden, keep)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.pack_vector(self._head(self._ops.to_torch(hidden)))

    @torch.no_grad()
    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Runs the network with its trunk's result given, since heads differ in what they add."""
        states = hidden.to(self._network.dtype)[None]
        unused_ids = torch.zeros(states.shape[:2], dtype=torch.int64, device=states.device)
        self._trunk.forward = lambda *_, **__: self._output_type(last_hidden_state=states)
        try:
            logits: torch.Tensor = self._network(unused_ids, use_cache=False).logits[0]
        finally:
            del self._trunk.forward
        return logits[:, : self._limits[0] + 1].float()

    @torch.no_grad()
    def _run(
        self, token_ids: torch.Tensor, positions: torch.Tensor, attend: Callable[..., torch.Tensor]
    ) -> Any:
        self._hook.attend = attend
        try:
            return self._trunk(token_ids[None], position_ids=positions[None], use_cache=False)
        finally:
            self._hook.attend = None


def _describe(
    config: ModelConfig,
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Any,
    options: dict[str, Any],
) -> AttentionSpec:
    settings, dim = getattr(module, "config", None), q.shape[-1]
    kinds = getattr(settings, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else None
    oddities = [text for name, text in _UNSUPPORTED_INPUTS.items() if options.get(name) is not None]
    if kind not in (None, "full_attention", "sliding_attention"):
        oddities.append(f"layers of {kind}")
    if mask is not None or not getattr(module, "is_causal", True):
        oddities.append("a mask of its own")
    if v.shape != k.shape or dim % 2:
        oddities.append("heads of odd or unequal sizes")
    if oddities:
        raise config.unsupported(f"Its attention has {' and '.join(oddities)}.")
    # Some models give the window only to the mask, which is not built.
    window = None if kind == "full_attention" else getattr(settings, "sliding_window", None)
    scale, softcap = options.get("scaling") or dim**-0.5, options.get("softcap")
    window = options.get("sliding_window") or window or None
    return AttentionSpec(q.shape[1], k.shape[1], dim, float(scale), window, softcap)

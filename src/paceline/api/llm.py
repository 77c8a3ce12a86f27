"""`LLM`: offline generation, with the engine in the caller's process and thread."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from tqdm import tqdm

from paceline import checks
from paceline.api.llm_engine import LLMEngine, pooling_options
from paceline.api.profiling import profile_call
from paceline.api.progress import Progress
from paceline.api.training import TrainerCalls
from paceline.compat.metrics import Metric
from paceline.config import EngineArgs
from paceline.exceptions import ValidationError
from paceline.inputs import PromptType
from paceline.lora.request import LoRARequest
from paceline.outputs import (
    ClassificationRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from paceline.pooling_params import PoolingParams
from paceline.requests.beams import BeamSearchOutput
from paceline.requests.prompts import ChatOptions, empty_prompt
from paceline.sampling_params import BeamSearchParams, SamplingParams
from paceline.text.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]


class LLM(TrainerCalls):
    """Takes the options of `EngineArgs`. Any thread may call it; calls take turns."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("disable_log_stats", True)
        self.llm_engine = LLMEngine(EngineArgs.from_options(model, **options))
        self.model_config = self.llm_engine.model_config

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, all are dropped.

        `sampling_params`, `lora_request` and `priority` are one for all, or a list of one each.
        """
        batch = _prompt_list(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        return self.llm_engine._generate(
            batch,
            _one_each("sampling_params", sampling_params, len(batch)),
            _one_each("priority", 0 if priority is None else priority, len(batch)),
            _one_each("lora_request", lora_request, len(batch)),
            tokenization_kwargs,
            Progress(len(batch), use_tqdm),
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate`, for one conversation or a list of them."""
        if chat_template_content_format not in ("auto", "string"):
            name = "chat_template_content_format"
            raise checks.wrong(name, "'auto' or 'string'", chat_template_content_format)
        options = ChatOptions(
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            documents=documents,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        is_batch = _is_list(messages) and len(messages) > 0 and _is_list(messages[0])
        chats: Sequence[Any] = messages if is_batch else [messages]
        return self.generate(
            self.llm_engine._render_chats(chats, options),
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[Any]]:
        """One embedding for each prompt, in order. If any prompt is refused, none runs.

        With the task token_embed, `outputs.data` is a tensor with a row for each token.
        """
        checks.unsupported("lora_request", lora_request)
        admission, batch = self.llm_engine._front.pooling_for("embed"), _prompt_list(prompts)
        params = _one_each("pooling_params", pooling_params, len(batch))
        options = pooling_options(tokenization_kwargs, truncate_prompt_tokens)
        outputs = self.llm_engine._pool(admission.embed(batch, params, options), use_tqdm)
        if "token_embed" in self.supported_tasks:
            import torch

            for one in outputs:
                one.outputs.data = torch.from_numpy(one.outputs.data)
        return outputs

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """The probability of each of the model's labels, for each prompt."""
        checks.unsupported("lora_request", lora_request)
        admission, batch = self.llm_engine._front.pooling_for("classify"), _prompt_list(prompts)
        params = _one_each("pooling_params", pooling_params, len(batch))
        options = pooling_options(tokenization_kwargs, None)
        return self.llm_engine._pool(admission.classify(batch, params, options), use_tqdm)

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: Literal["embed", "token_embed", "classify"] | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """`embed` or `classify`, with each result as a tensor. By default, the model's own task."""
        import torch

        tasks = "embed", "token_embed", "classify"
        own = next((task for task in tasks if task in self.supported_tasks), "embed")
        self.llm_engine._front.require(
            task := checks.choice("pooling_task", pooling_task or own, tasks)
        )
        if task == "token_embed":
            return self.embed(prompts, pooling_params=pooling_params, **options)
        outputs = getattr(self, task)(prompts, pooling_params=pooling_params, **options)
        for one in outputs:
            values = one.outputs.embedding if task == "embed" else one.outputs.probs
            one.outputs = PoolingOutput(torch.tensor(values))
        return [PoolingRequestOutput(**vars(one)) for one in outputs]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """A score for each document in `data_2`, against one query or against one each."""
        checks.unsupported("lora_request", lora_request)
        admission = self.llm_engine._front.pooling_for("score")
        options = pooling_options(tokenization_kwargs, truncate_prompt_tokens)
        job = admission.score(data_1, data_2, pooling_params, options, chat_template)
        return self.llm_engine._pool(job, use_tqdm)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. Their tokens and text start with it."""
        if not isinstance(params, BeamSearchParams):
            raise checks.wrong("params", "a BeamSearchParams", params)
        batch, checked, outputs = _prompt_list(prompts), replace(params), []
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        adapters = _one_each("lora_request", lora_request, len(batch))
        size = len(batch) if concurrency_limit is None else concurrency_limit
        starts = range(0, len(batch), checks.integer("concurrency_limit", size, 1))
        for start in tqdm(starts, "Beam search", disable=not use_tqdm):
            some = slice(start, start + size)
            outputs += self.llm_engine._search_beams(
                batch[some], checked, priorities[some], adapters[some]
            )
        return outputs

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self.llm_engine.supported_tasks

    def get_metrics(self) -> list[Metric]:
        """It needs `disable_log_stats=False`."""
        return self.llm_engine.get_metrics()

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses when given none: the model's generation_config.json."""
        return SamplingParams(**self.llm_engine.default_sampling_params)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return self.llm_engine.reset_prefix_cache(reset_running_requests, reset_connector)

    def sleep(self, level: int = 1, mode: Literal["abort", "keep"] = "abort") -> None:
        """Free the device until `wake_up`. Level 1 keeps the weights, and level 2 drops them."""
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """It serves again once both "weights" and "kv_cache" have been named."""
        self.llm_engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_only: bool = False,
    ) -> list[Any]:
        """Call a worker's method, or a function that takes a worker. Each rank gives a result.

        Unless it is `read_only`, the call is taken to change the model, which a shutdown undoes.
        """
        return self.llm_engine.collective_rpc(method, timeout, args, kwargs, read_only=read_only)

    def start_profile(self) -> None:
        """Run torch's profiler in each rank. It needs `profiler_config`."""
        self.collective_rpc(**profile_call(self.llm_engine.args, starts=True))

    def stop_profile(self) -> None:
        """Write each rank's trace."""
        self.collective_rpc(**profile_call(self.llm_engine.args, starts=False))

    def shutdown(self) -> None:
        """Free the model and its cache. Dropping the last reference does the same."""
        self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    batch = list(prompts.tolist() if getattr(prompts, "ndim", 0) else prompts)
    if not batch:
        raise empty_prompt()
    return [batch] if checks.is_integer(batch[0]) else batch


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise ValidationError(
            f"There are {count} prompts, but {name} has {len(value)} items. "
            "Give one for all, or one for each.",
            parameter=name,
        )
    return list(value)

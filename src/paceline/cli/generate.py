"""`paceline generate`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from paceline import checks
from paceline.api.llm import LLM
from paceline.api.llm_engine import LLMEngine
from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine, positional
from paceline.cli.terminal import show
from paceline.exceptions import PacelineError
from paceline.inputs import TokensPrompt
from paceline.requests.front_end import fresh_seed
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.server.args import option
from paceline.server.fields import given


@dataclass(kw_only=True)
class GenerateOptions:
    prompt: str = positional("the text to continue, or - to read it from standard input.")
    chat: bool = option(False, "Send PROMPT as a user's message, through the chat template.")
    max_tokens: int = option(256, "Most tokens to generate.")
    temperature: float | None = option(None, "0 is greedy. Default: the model's, or 1.")
    top_p: float | None = option(None, "Draw from the likeliest tokens that add up to this.")
    top_k: int | None = option(None, "Draw from this many of the likeliest tokens.")
    seed: int | None = option(
        None, "Makes the text repeatable. Default: a new one, which is logged."
    )
    stop: Sequence[str] = option((), "End the text before any of these.")


def generate(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, GenerateOptions)
    engine_args.disable_log_stats = True  # or the lines would land inside the text
    sampling = given(
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        seed=options.seed,
        stop=options.stop,
        output_kind=RequestOutputKind.DELTA,
    )
    SamplingParams(**sampling)  # a bad value is reported before the model loads
    text = sys.stdin.read().removeprefix("\ufeff") if options.prompt == "-" else options.prompt
    with LLM(**vars(engine_args)) as llm:
        engine = llm.llm_engine
        if options.seed is None:
            sampling["seed"] = fresh_seed()
        params = SamplingParams(**(engine.default_sampling_params | sampling))
        engine.add_request("prompt", _as_chat(engine, text) if options.chat else text, params)
        while engine.has_unfinished_requests():
            for result in engine.step():
                (output,) = result.outputs
                if output.finish_reason == "error":
                    raise PacelineError(f"Generation failed: {output.stop_reason}")
                show(output.text)
    show("\n")


def _as_chat(engine: LLMEngine, text: str) -> TokensPrompt:
    messages = [{"role": "user", "content": checks.unicode_text("prompt", text)}]
    token_ids = engine.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    return TokensPrompt(prompt_token_ids=token_ids)

"""Each request field of vLLM 0.36 is honoured, refused by name, or known to change no reply."""

from typing import NamedTuple

import pytest

from paceline.server.app import model_routes
from paceline.server.body import parse
from paceline.server.errors import ApiError
from paceline.server.routes import lora
from tests.server.launch import HELLO

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, GENERATE = "/v1/messages", "/inference/v1/generate"
ROUTES = {route.path: route for route in [*model_routes(), *lora.ROUTES]}


class Fields(NamedTuple):
    body: dict  # the least that the route takes
    honoured: str
    refused: str = ""
    inert: str = ""  # hints, and what vLLM reads only on routes that paceline lacks
    within: tuple = ()  # the keys that lead from the body to the object with these fields


DRAW = """temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
logit_bias stop stop_token_ids ignore_eos min_tokens include_stop_str_in_output skip_special_tokens
spaces_between_special_tokens structured_outputs thinking_token_budget """
SAMPLES = "n max_tokens logprobs prompt_logprobs logprob_token_ids allowed_token_ids bad_words "
SAMPLES += "stream_interval "
QUEUE = "model priority request_id cache_salt "
OPENAI = (
    DRAW
    + "return_weight_versions "
    + SAMPLES
    + QUEUE
    + """stream stream_options echo response_format truncate_prompt_tokens truncation_side
    add_special_tokens return_tokens_as_token_ids return_token_ids vllm_xargs
    use_beam_search length_penalty """
)
TEMPLATE = """messages tools documents chat_template chat_template_kwargs add_generation_prompt
continue_final_message reasoning_effort mm_processor_kwargs """
POOLING = QUEUE + "truncate_prompt_tokens truncation_side padding use_activation "
MEDIA = "media_io_kwargs mm_processor_kwargs "
TRANSFER = "kv_transfer_params ec_transfer_params "
NOT_OPENAI = (
    TRANSFER
    + """watermarking repetition_detection
    routed_experts_prompt_start guided_json guided_regex guided_choice guided_grammar
    guided_whitespace_pattern guided_decoding guided_decoding_backend structural_tag """
)
NOT_PAIRS = MEDIA + "max_tokens_per_query max_tokens_per_doc instruction add_special_tokens "
NOT_PAIRS += "chat_template_kwargs"
RENDER = "mm_payload return_mm_kwargs "
CONVERSATION = "model messages system tools tool_choice thinking output_config "
CONVERSATION += "chat_template_kwargs "


def anthropic(**fields):
    return {"model": "", "messages": [*HELLO], "max_tokens": 1} | fields


FIELDS = [
    (
        CHAT,
        Fields(
            {"messages": HELLO},
            OPENAI + TEMPLATE + "top_logprobs max_completion_tokens tool_choice "
            "parallel_tool_calls include_reasoning return_prompt_text",
            NOT_OPENAI + "media_io_kwargs",
            RENDER + "user session_id return_token_offsets",
        ),
    ),
    (
        CHAT,
        Fields(
            {"messages": HELLO},
            "role content name tool_call_id tool_calls reasoning refusal tools task function_call",
            "",
            "annotations audio",
            ("messages", 0),
        ),
    ),
    (
        COMPLETIONS,
        Fields(
            {"prompt": "Hi"},
            OPENAI + "prompt",
            NOT_OPENAI + "suffix prompt_embeds",
            RENDER + "user session_id return_token_offsets",
        ),
    ),
    (
        RESPONSES,
        Fields(
            {"input": "Hi"},
            DRAW
            + QUEUE
            + """background include input instructions max_output_tokens metadata
            parallel_tool_calls previous_response_id reasoning include_reasoning store stream text
            tool_choice tools top_logprobs vllm_xargs chat_template_kwargs truncation
            mm_processor_kwargs""",
            TRANSFER + "media_io_kwargs watermarking prompt "
            "enable_response_messages previous_input_messages",
            RENDER + "service_tier user prompt_cache_key prompt_cache_options "
            "prompt_cache_retention safety_identifier session_id max_tool_calls",
        ),
    ),
    (
        RESPONSES,
        Fields(
            {"input": HELLO},
            "type role content call_id name arguments output summary encrypted_content namespace "
            "id status",
            within=("input", 0),
        ),
    ),
    (
        MESSAGES,
        Fields(
            anthropic(),
            CONVERSATION + "max_tokens min_tokens stop_sequences stream temperature top_k top_p "
            "cache_salt vllm_xargs",
            TRANSFER + "watermarking structured_outputs response_format guided_json",
            RENDER + "metadata",
        ),
    ),
    (
        MESSAGES,
        Fields(
            anthropic(tools=[{"name": "f"}]),
            "type name description input_schema strict defer_loading",
            within=("tools", 0),
        ),
    ),
    (f"{MESSAGES}/count_tokens", Fields(anthropic(), CONVERSATION)),
    (
        GENERATE,
        Fields(
            {"token_ids": [5]},
            QUEUE + "token_ids sampling_params output_mode stream stream_options return_token_ids",
            TRANSFER + MEDIA + "features content_parts reasoning_ended reasoning_parser_kwargs "
            "return_prompt_features encode_media_fragment",
            "token_offsets parse_context",
        ),
    ),
    (
        GENERATE,
        Fields(
            {"token_ids": [5], "sampling_params": {}},
            DRAW + SAMPLES + "detokenize extra_args trace_decode_token_ids",
            "watermarking prompt_logprob_token_ids prompt_logprob_start skip_reading_prefix_cache "
            "repetition_detection routed_experts_prompt_start",
            "flat_logprobs output_kind skip_clone output_text_buffer_length",
            ("sampling_params",),
        ),
    ),
    (
        "/tokenize",
        Fields(
            {},
            TEMPLATE + "model prompt add_special_tokens return_token_strs",
            "media_io_kwargs",
            "response_format",  # a schema is never part of the prompt
        ),
    ),
    ("/detokenize", Fields({"tokens": [5]}, "model tokens")),
    (
        "/v1/embeddings",
        Fields(
            {"input": "Hi"},
            POOLING + "input add_special_tokens encoding_format dimensions embed_dtype endianness "
            "messages add_generation_prompt continue_final_message chat_template "
            "chat_template_kwargs",
            MEDIA + "normalize",
            "user",
        ),
    ),
    (
        "/score",
        Fields(
            {}, POOLING + "data_1 data_2 queries documents items text_1 text_2", NOT_PAIRS, "user"
        ),
    ),
    (
        "/rerank",
        Fields(
            {"query": "a", "documents": ["b"]},
            POOLING + "query documents top_n return_documents",
            NOT_PAIRS,
            "user",
        ),
    ),
    (
        "/v1/load_lora_adapter",
        Fields(
            {"lora_name": "a", "lora_path": "b"},
            "lora_name lora_path load_inplace",
            "is_3d_lora_weight",
        ),
    ),
    ("/v1/unload_lora_adapter", Fields({"lora_name": "a"}, "lora_name", inert="lora_int_id")),
]


def with_field(value, within, field):
    if not within:
        return value | field
    key, *rest = within
    inner = with_field(value[key], rest, field)
    return [inner] if key == 0 else value | {key: inner}


@pytest.mark.parametrize(("path", "fields"), FIELDS, ids=[path for path, _ in FIELDS])
def test_no_field_is_dropped(path, fields):
    """A field that is read objects to a value of the wrong type. No field takes this one."""
    route = ROUTES[path]

    def objection(name):
        try:
            parse(
                with_field(fields.body, fields.within, {name: [[[]]]}),
                route.request,
                route.refusals,
            )
        except ApiError as error:
            assert name in error.message
            return "refused" if "not supported" in error.message else "honoured"
        return "inert"

    for kind in ("honoured", "refused", "inert"):
        assert [name for name in getattr(fields, kind).split() if objection(name) != kind] == []


def test_min_tokens_in_messages(toy):
    """An end of sequence is hard to come by with random weights, so a stop string stands in."""
    body = anthropic(max_tokens=8, temperature=0)
    text = toy.post(MESSAGES, **body)["content"][0]["text"]
    body["stop_sequences"] = [text[0]]
    assert toy.post(MESSAGES, **body)["usage"]["output_tokens"] == 1
    assert toy.post(MESSAGES, **body, min_tokens=5)["usage"]["output_tokens"] > 5


@pytest.mark.parametrize(("path", "body"), [(RESPONSES, {"input": "Hi"}), (MESSAGES, anthropic())])
def test_vllm_xargs_reach_admission(toy, path, body):
    reply = toy.http.post(path, json=body | {"vllm_xargs": {"x": "x" * 2**20}})
    assert reply.status_code == 400 and "1048576 bytes" in reply.text


def test_the_priority_header(tight, server):
    def post(to, header, **body):
        body = {"prompt": "Hi", "max_tokens": 1} | body
        return to.http.post(COMPLETIONS, json=body, headers={"x-vllm-priority": header})

    assert post(tight, "-3").status_code == 200
    assert post(tight, "soon").json()["error"]["param"] == "X-Vllm-Priority"
    # Without the priority policy any priority but 0 is refused, which shows the one that won.
    assert post(server, "-3").json()["error"]["param"] == "priority"
    assert post(server, "0", priority=5).status_code == 200


def prompt_of(server, messages, **fields):
    return server.chat(messages, max_tokens=1, return_prompt_text=True, **fields)["prompt_text"]


def test_an_assistants_refusal_is_part_of_the_conversation(toy):
    def history(**said):
        return [*HELLO, {"role": "assistant", **said}, *HELLO]

    expected = prompt_of(toy, history(content="I cannot."))
    assert "I cannot.<|im_end|>" in expected
    assert prompt_of(toy, history(content=None, refusal="I cannot.")) == expected
    assert "Well.\nNo.<|im_end|>" in prompt_of(toy, history(content="Well.", refusal="No."))
    parts = [{"type": "refusal", "refusal": "I cannot."}]
    reply = toy.post(RESPONSES, input=history(content=parts), max_output_tokens=1)
    assert reply["usage"]["input_tokens"] == len(toy.tokens(expected))


def test_keys_of_a_message_reach_the_template(tight):
    messages = [{"role": "user", "content": "a", "task": "b", "tools": [{"c": "d"}]}]
    template = "{{ messages[0].task }} {{ messages[0].tools[0].c }}"
    assert prompt_of(tight, messages, chat_template=template) == "b d"


def test_documents_that_the_template_would_drop_are_refused(toy):
    assert toy.refusal(CHAT, messages=HELLO, documents=[{"text": "a"}])["param"] == "documents"


def test_generate_returns_the_prompts_ids(toy):
    fields = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2}, "return_token_ids": True}
    assert toy.post(GENERATE, **fields)["prompt_token_ids"] == [5, 6]
    assert toy.events(GENERATE, **fields)[0]["prompt_token_ids"] == [5, 6]


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_truncation_keeps_bos_and_cuts_the_side_that_is_named(tight, side):
    """This server's tokenizer adds a BOS, whose id is 1, and so does its chat template."""
    fields = {"truncate_prompt_tokens": 4, "truncation_side": side, "return_token_ids": True}

    def kept(ids, count):
        return ids[:count] if side == "right" else ids[-count:]

    ids = tight.tokens(text := "one two three four five six")
    assert tight.complete(text, max_tokens=1, **fields)["prompt_token_ids"] == [1, *kept(ids, 3)]
    assert tight.complete(ids, max_tokens=1, **fields)["prompt_token_ids"] == kept(ids, 4)
    bos, *chat = tight.post("/tokenize", messages=HELLO)["tokens"]
    assert tight.chat(max_tokens=1, **fields)["prompt_token_ids"] == [bos, *kept(chat, 3)]

"""Formats that the server learns from a template, with no flag."""

import json

import openai

from tests.server.launch import HELLO, serving
from tests.text.replies import named, tool
from tests.text.templates import INVENTED, chat_template

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHANNELS = chat_template(
    thought="<|muse|>{{ m.reasoning_content }}<|over|><|turn|>assistant<|body|>",
    answer="<|say|>{{ m.content }}",
    prompt="{{ '<|muse|>' if deep_thinking }}",
)


def test_a_real_model_picks_a_tool_and_uses_its_result(tmp_path):
    tools = [
        tool("get_time", CITY, description="Get the local time in a city."),
        tool("get_weather", CITY, description="Get the current weather in a city."),
    ]
    messages = [{"role": "user", "content": "What is the weather like in Boston?"}]
    model, flags = "ibm-granite/granite-4.0-350m", ["--max-model-len=512"]
    with (
        serving(tmp_path, model, *flags, "--kv-cache-memory-bytes=128M") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        request = {"model": model, "tools": tools, "temperature": 0, "max_tokens": 48}
        with client.chat.completions.stream(messages=messages, **request) as stream:
            for _ in stream:
                pass
            (choice,) = stream.current_completion_snapshot.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Boston"}

        asked = {"id": call.id, "type": "function", "function": call.function.model_dump()}
        messages.append({"role": "assistant", "tool_calls": [asked]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Snow, -3 C"})
        answer = client.chat.completions.create(messages=messages, **request).choices[0].message
        assert "snow" in answer.content.lower() and not answer.tool_calls


def test_a_forced_call_in_a_format_that_no_model_has(agent):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}}
    request = {"tools": [tool("go", schema)], "tool_choice": named("go"), "max_tokens": 200}
    message = agent.chat(chat_template=INVENTED["labelled tags"], **request)["choices"][0][
        "message"
    ]
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], message["content"]) == ("go", None)
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


def test_a_template_s_own_switch_and_the_header_of_its_answer(agent):
    request = {"chat_template": CHANNELS, "reasoning_effort": "low"}
    tokens = agent.post("/tokenize", messages=HELLO, **request)["tokens"]
    assert agent.post("/detokenize", tokens=tokens)["prompt"].endswith("<|muse|>")
    request |= {"structured_outputs": {"choice": ["Yes"]}, "thinking_token_budget": 3}
    (choice,) = agent.chat(**request, max_tokens=60, return_token_ids=True)["choices"]
    assert choice["message"]["reasoning"] and choice["message"]["content"] == "Yes"
    written = agent.post("/detokenize", tokens=choice["token_ids"])["prompt"]
    assert "<|over|><|turn|>assistant<|body|><|say|>Yes" in written

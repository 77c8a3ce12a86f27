"""Runs the tools that a model calls, and hands back their results, until it answers.

pip install openai
paceline serve HuggingFaceTB/SmolLM2-135M-Instruct --tool-call-parser hermes
python examples/usage/tool_loop.py

A model whose chat template shows how it writes calls needs no --tool-call-parser.
"""

import json
import os

from openai import OpenAI

MAX_CALLS = 4
TEMPERATURES = {"Oslo": 4, "Rome": 19, "Lima": 23}


def get_weather(city):
    return f"It is {TEMPERATURES[city]} degrees in {city}."


FUNCTIONS = {"get_weather": get_weather}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city now.",
            "strict": True,  # the arguments will fit this schema
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": list(TEMPERATURES)}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id

messages = [{"role": "user", "content": "How warm is it in Rome?"}]
# A small model has to be made to call at first, and any model made to answer at last.
for tool_choice in ["required", *["auto"] * (MAX_CALLS - 1), "none"]:
    [choice] = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=TOOLS,
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=80,
    ).choices
    if choice.finish_reason != "tool_calls":
        print(f"Answer: {choice.message.content}")
        break
    messages.append(choice.message)
    for call in choice.message.tool_calls:
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

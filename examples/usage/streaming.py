"""Prints a reply as it is written, and then what it cost.

pip install openai
paceline serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/usage/streaming.py
"""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id

# Leaving the block early closes the connection, and the server then stops generating.
with client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=60,
    stream=True,
    stream_options={"include_usage": True},
) as stream:
    for chunk in stream:
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        if usage := chunk.usage:
            print(f"\n[{usage.prompt_tokens} tokens in, {usage.completion_tokens} out]")

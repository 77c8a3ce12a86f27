"""Answers a batch of prompts, and then a batch of chats, with no server.

python examples/usage/offline_batch.py [MODEL]
"""

import sys

from paceline import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = [f"The capital of {country} is" for country in ("France", "Japan")]
questions = ["What is the capital of Spain?", "Who wrote Hamlet?"]

with LLM(model) as llm:
    # Give all the prompts in one call: they run together, and come back in order.
    params = SamplingParams(temperature=0, max_tokens=24, stop=".")
    for result in llm.generate(prompts, params):
        print(f"{result.prompt}{result.outputs[0].text}.")

    chats = [[{"role": "user", "content": question}] for question in questions]
    for question, result in zip(questions, llm.chat(chats, params), strict=True):
        print(f"{question} {result.outputs[0].text}.")

"""Gets a reply as a Pydantic object. The server lets the model write nothing but a valid one.

pip install openai
paceline serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/usage/pydantic_output.py
"""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Person(BaseModel):
    # Bounds keep a small model from running on until max_tokens.
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    job: Literal["teacher", "engineer", "doctor"]


client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "unused"),
)
model = client.models.list().data[0].id

# The model does not see the schema, so the prompt says what is wanted.
prompt = "Maria is a doctor, and is 41 years old. Give her name, age and job as JSON."
reply = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": prompt}],
    response_format=Person,
    temperature=0,
    max_tokens=200,
)
print(repr(reply.choices[0].message.parsed))

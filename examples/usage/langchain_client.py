"""LangChain as the client: a streamed chain, and structured output.

pip install langchain-openai
paceline serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/usage/langchain_client.py [MODEL]
"""

import os
import sys
from typing import Literal

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Place(BaseModel):
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


chat = ChatOpenAI(
    model=sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "unused"),
    temperature=0,
    max_tokens=60,
)

question = ChatPromptTemplate([("user", "What is the capital of {country}?")])
for text in (question | chat | StrOutputParser()).stream({"country": "Japan"}):
    print(text, end="", flush=True)
print()

place = chat.with_structured_output(Place).invoke("On which continent is Japan? Answer in JSON.")
print(repr(place))

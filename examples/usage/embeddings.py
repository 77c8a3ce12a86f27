"""Finds the document that is nearest to a question, with no server.

python examples/usage/embeddings.py [MODEL]
"""

import sys

import numpy as np

from paceline import LLM

model = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
question = "Which river is the longest?"
documents = [
    "Bread needs an hour to rise.",
    "The Nile flows for 6,650 kilometres.",
    "Mont Blanc is the highest of the Alps.",
]

with LLM(model) as llm:
    results = llm.embed([question, *documents])

vectors = np.array([result.outputs.embedding for result in results])
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
cosines = vectors[1:] @ vectors[0]
for cosine, document in sorted(zip(cosines, documents, strict=True), reverse=True):
    print(f"{cosine:6.3f}  {document}")

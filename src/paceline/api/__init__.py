"""The front end: `LLM`, `LLMEngine` and `AsyncLLM`, admission, and turning tokens into outputs."""

"""The classes that programs use: `LLM`, `LLMEngine` and `AsyncLLM`."""

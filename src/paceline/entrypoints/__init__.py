"""The modules that vLLM's launch scripts name after `python -m`."""

"""LoRA adapters as callers name them, and their files. Nothing here holds a tensor."""

"""Who holds which blocks of the KV cache. See "The KV cache" in docs/architecture.md."""

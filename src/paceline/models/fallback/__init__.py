"""Runs a decoder that no family covers through transformers."""

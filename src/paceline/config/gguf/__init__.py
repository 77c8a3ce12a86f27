"""GGUF files, shown to the rest of paceline as the Hugging Face model that they were made from."""

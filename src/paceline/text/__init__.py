"""Text in and out: the tokenizer, chat templates, detokenizing and stop strings."""

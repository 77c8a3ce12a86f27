"""LoRA: reading a PEFT adapter, and the slots that apply it."""

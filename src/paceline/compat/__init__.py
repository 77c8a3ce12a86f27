"""What paceline knows of vLLM's names: its import paths, and its options that paceline lacks."""

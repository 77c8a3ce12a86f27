"""Models that draft tokens from a target's hidden states."""

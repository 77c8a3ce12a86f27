"""Learning a model's format from replies that its own templates write."""

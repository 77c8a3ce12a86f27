"""Regular languages as trees: read from patterns, combined, and written for each library."""

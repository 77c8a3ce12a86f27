"""Each module here runs one of the `paceline` commands."""

"""A request's life in the front end: admission, tracking, and turning tokens into outputs."""

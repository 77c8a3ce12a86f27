"""The HTTP server. It talks to an engine in another process, and never imports torch."""

"""The engines behind a front end: starting, routing to, watching and replacing them."""

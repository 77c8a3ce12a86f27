"""From a socket to a route: accepting clients, bounding them, and the checks before a route."""

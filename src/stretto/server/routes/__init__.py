"""One module for each family of routes. Each has a `router`."""

"""What every request has and passes: the service, its exchange, its key and its place."""

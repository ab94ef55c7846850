"""The error that ends a benchmark with a message in place of a traceback."""


class BenchmarkError(Exception):
    """Something that a benchmark needs is missing, or a side gave a wrong answer."""

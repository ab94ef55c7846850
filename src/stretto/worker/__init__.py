"""The process that owns the cores and hosts the stages, and the front's handle on it."""

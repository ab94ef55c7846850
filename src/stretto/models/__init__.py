"""One file an architecture, written once against the ops protocol."""

"""Sends answers and errors, whole or as events, for as long as the client is there."""

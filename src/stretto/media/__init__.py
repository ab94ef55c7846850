"""Turns pictures and sound, as users send them, into what an encoder takes."""

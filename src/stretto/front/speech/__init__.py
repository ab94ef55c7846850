"""Turns a recording into requests for Whisper, and their tokens into a transcript."""

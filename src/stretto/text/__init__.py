"""Turns text and chats into tokens, and tokens back into text."""

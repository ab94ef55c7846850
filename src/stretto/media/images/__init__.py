"""Turns the images that users send into what a vision encoder takes."""

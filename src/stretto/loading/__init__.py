"""Finds a model's files and reads them onto a back end."""

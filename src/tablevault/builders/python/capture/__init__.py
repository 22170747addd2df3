"""Copies a live function, with all that it reaches, into the text of a module."""

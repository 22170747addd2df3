"""Copies a live function, with all that it reaches, into the text of a module."""

from tablevault.builders.python.capture.function import CapturedFunction, capture

__all__ = ["CapturedFunction", "capture"]

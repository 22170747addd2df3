"""Cells that an author sets over computed ones."""

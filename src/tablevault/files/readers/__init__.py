"""Readers for the files that people ingest."""

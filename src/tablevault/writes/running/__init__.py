"""Executions: start, resume, pause and stop them, and try them out without committing."""

"""Explain a cell: the call that made it, and the cells that the call read."""

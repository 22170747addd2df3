"""Find the rows, cells, calls and texts that hold some rows. Nothing here writes."""

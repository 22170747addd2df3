"""Builder files, builder types and the functions that they call."""

"""Parse SQL, run it in a sandbox, and trace its cells to their sources."""

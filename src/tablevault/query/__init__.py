"""Parse SQL and run it in a sandbox."""

"""`build`, `refresh` and `run`, which write ordinary builders and execute them."""

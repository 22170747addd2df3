"""Work out what a function depends on, without running it."""

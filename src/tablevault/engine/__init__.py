"""Planning and running the builders of one instance."""

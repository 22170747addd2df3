"""The cases. Each takes an empty folder and a scale, and gives its lines of the report."""

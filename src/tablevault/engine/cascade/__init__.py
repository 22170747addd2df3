"""Let a classifier label the easy rows of a column, and audit it against the model."""

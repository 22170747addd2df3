"""Value types, their stored forms, and hashing."""

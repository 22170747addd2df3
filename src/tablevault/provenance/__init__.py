"""What a stored cell was made from, and whether that still holds. No code of the vault runs."""

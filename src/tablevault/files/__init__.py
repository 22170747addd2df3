"""Files outside the vault: read them, and notice when they change."""

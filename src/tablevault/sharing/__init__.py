"""Push, pull and merge: share a vault's records through a remote."""

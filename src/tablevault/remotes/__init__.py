"""Move hashed objects and a numbered log to and from a folder or a bucket. It knows nothing of vaults."""

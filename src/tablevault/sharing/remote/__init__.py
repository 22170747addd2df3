"""The hashed objects and the numbered log that a remote keeps in a folder or a bucket."""

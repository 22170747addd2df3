"""The write protocol, and every operation that follows it."""

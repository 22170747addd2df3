"""The operation protocol, and each write."""

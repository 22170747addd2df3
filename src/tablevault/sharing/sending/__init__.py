"""What a vault has to share, and pushing it."""

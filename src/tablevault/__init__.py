"""TableVault."""

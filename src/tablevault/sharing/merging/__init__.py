"""Join the instances of a version that two vaults both changed."""

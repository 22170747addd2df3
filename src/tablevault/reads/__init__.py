"""Every read of a vault. None imports or runs its code."""

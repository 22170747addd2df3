"""Jobs of many model calls, on the public API alone. Vaults import these modules, so they never move."""

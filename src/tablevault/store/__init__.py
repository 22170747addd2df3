"""The vault on disk: layout, catalog, locks, objects and call records."""

"""The vault's Python modules: loading and fingerprints."""

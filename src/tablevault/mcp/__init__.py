"""Serve a vault to agents by the Model Context Protocol. It calls only the public API."""

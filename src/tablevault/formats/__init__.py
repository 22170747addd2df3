"""Readers of tables, documents and YAML."""

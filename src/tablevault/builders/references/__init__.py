"""The reference language: grammar and resolution. Nothing here does I/O."""

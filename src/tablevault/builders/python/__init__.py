"""Users' Python code: copy it, fingerprint it and load it."""

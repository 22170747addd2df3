"""Run a builder that has a cascade. The method itself is in `tablevault.cascade`."""

"""The inputs of a finished instance's cells, found again from its stored builders. No vault code runs."""

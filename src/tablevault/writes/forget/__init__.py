"""`forget`: `deciding/` finds all that holds some rows, and `erasing/` removes it in one commit."""

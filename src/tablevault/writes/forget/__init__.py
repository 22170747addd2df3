"""`forget`: `plan.py` finds all that holds some rows, and `erasing.py` removes it in one commit."""

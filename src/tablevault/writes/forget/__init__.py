"""`forget`: `plan.py` finds all that holds some rows, and `revising.py` removes it in one commit."""

"""The text of each kind of document, and the rules that they share."""

"""HTML for notebooks, and the parts of it that the review page shares."""

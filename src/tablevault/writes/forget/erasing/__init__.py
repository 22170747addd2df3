"""Stage the files of a vault without what a plan names, and commit them."""

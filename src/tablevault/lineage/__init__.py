"""Why a cell is what it is: explanations, the lineage graph and staleness."""

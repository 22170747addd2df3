"""Write an instance, its provenance or its lineage to files outside the vault."""

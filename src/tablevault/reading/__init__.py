"""Read a vault: its data, history, metadata tables and ledger. No vault code runs."""

"""Reading the vault: data, explanations, metadata tables, SQL and exports."""

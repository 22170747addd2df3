"""Built-in functions, by the module names that builders use."""

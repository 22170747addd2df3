"""Make a builder's missing calls, record them, and keep them within the budget."""

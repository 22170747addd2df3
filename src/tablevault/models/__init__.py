"""The builder types that call models, and the providers behind them."""

"""Built-in setups (a model, data and sizes), as TOML files."""

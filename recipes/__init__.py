"""Built-in recipes (methods), as TOML files."""

"""Where the models run: every Ray call is in this package."""

"""The experiments behind the manual's figures. `make results` runs them."""

"""Advantages and losses as pure functions, and the model and optimiser around them."""

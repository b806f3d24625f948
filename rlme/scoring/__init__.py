"""Finds rewards by name, runs them, and checks and combines their scores."""

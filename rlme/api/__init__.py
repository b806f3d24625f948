"""Wires the parts together: a module for each thing that a user can ask for."""

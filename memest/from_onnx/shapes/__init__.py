"""Gives every tensor a concrete shape and dtype."""

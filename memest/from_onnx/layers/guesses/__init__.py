"""Rewrites that guess what an export leaves out. Each guess is reported, and has an option that overrides it."""

"""How much GPU memory a network needs, where it goes, and what fits."""

"""The parts of the HTML page: its plots, its table of layers, its style and its script."""

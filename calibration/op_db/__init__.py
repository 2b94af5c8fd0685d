"""Checks every operator's scratch memory against a GPU, on PyTorch's own samples (op_db) made large.

`record` runs on the GPU. `compare` traces the same calls without one, and writes the list of checked operators.
"""

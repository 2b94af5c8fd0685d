"""Sees every operator, runs it without data, and works out what CUDA would allocate for it."""

"""Turns PyTorch code into a timeline, by running it on tensors without data."""

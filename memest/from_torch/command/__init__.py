"""Runs a training script, or a function from a notebook, in a child process."""

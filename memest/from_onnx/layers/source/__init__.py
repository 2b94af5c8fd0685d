"""Follows the model's Python code, as far as the file records it, to find how long each tensor stays.

The default exporter keeps one line of source for each `forward` that was running. Those lines are parsed, never run.
"""

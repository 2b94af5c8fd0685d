"""Turns a loop into a dry one: a small program that runs its counters and conditions, and none of its tensor work."""

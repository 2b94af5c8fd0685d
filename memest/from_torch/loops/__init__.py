"""Cuts a script's loops short once their memory repeats."""

"""Replaces functions of Python and of libraries, for the protection and for the pretend GPU."""

"""Reads ahead the data that a loop loads by itself. A fork runs the loop's body with its models left out."""

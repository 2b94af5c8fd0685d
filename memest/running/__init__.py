"""The one way to run the user's code: a child process that is protected from its first import to its exit."""

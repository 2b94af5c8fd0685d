"""Shows the code its own changes to files, and keeps them from the real ones."""

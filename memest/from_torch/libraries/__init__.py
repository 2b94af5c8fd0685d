"""One adapter for each outside library that memest changes, with the private names that it needs."""

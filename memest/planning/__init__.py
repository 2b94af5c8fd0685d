"""The largest batch or size that fits, and what to change."""

"""The system's own guards."""

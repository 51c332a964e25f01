"""Which blocks a step retrieves."""

"""What we need of Python and of the machine."""

"""Every stored format, and the one way to read and to write a file."""

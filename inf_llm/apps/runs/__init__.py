"""The results of runs that can be resumed, and shared among processes."""

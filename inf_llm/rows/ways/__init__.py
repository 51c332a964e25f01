"""The three ways to read: Exact, Lookup and Retrieve. ladder.py says which of them a row of some length gets."""

"""A long text as pieces that are each read once: where it is cut, and where their keys and values are kept."""

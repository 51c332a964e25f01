"""Find, then read again: a few heads index a long text, and the passages that they find answer a question."""

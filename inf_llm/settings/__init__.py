"""Settings are checked once, fitted to a model, and then frozen."""

"""How the applications load a model, and fit prompts to its limits."""

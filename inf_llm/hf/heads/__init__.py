"""The few attention heads that a search uses: finding them, and running the model up to them."""

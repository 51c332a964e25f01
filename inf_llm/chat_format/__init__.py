"""Chat templates, reasoning and calls of tools, for the chat and the server alike."""

"""An OpenAI-compatible server around one running batch."""

"""An HTTP server around one running batch."""

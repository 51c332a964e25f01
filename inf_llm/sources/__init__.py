"""What a reply drew on, and what its prompt's last token saw."""

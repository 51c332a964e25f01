"""What a row reads when its keys are not all stored: its frame, its requests and their passages."""

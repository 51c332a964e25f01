"""What people see: progress, pictures, and text that stays text."""

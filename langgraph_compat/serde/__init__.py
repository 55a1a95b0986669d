"""Live objects to bytes and back."""

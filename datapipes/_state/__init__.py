"""What a saved state remembers of the data."""

"""Thread IR: what one lane does."""

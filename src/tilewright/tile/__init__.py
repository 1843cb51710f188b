"""Tile IR, and the two generators that produce it."""

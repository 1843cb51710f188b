"""Timing and checking of compiled models."""

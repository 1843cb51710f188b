"""Timing a dispatch's configs on the device, and the file that keeps the winners."""

"""Smoothers whose structure is learned from the response."""

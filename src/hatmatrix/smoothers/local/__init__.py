"""Smoothers that weight the nearby rows."""

"""The cases of `wide.py`, a module for each part of the product."""

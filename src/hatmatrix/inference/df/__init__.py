"""Satterthwaite degrees of freedom."""

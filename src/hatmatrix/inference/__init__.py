"""Covariances of least-squares coefficients, and the tables made from them."""

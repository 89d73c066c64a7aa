"""Covariance estimators, one to a module."""

"""Covariance estimators for a fit with absorbed fixed effects."""

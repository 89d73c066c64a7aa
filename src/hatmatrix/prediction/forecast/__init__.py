"""Forecasts: a regression, an autoregression of its residuals, and rolling-origin calibration."""

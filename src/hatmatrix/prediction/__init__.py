"""Predictions for new rows: flags, intervals, and the weights of the observations."""

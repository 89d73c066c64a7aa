"""Least squares: the solver, the residual pass and whitening."""

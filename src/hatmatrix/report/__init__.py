"""The HTML report, and coefficient tables and plots for documents."""

lazy from hatmatrix.report.coefficient_plots import plot_coefficients
lazy from hatmatrix.report.render import report
lazy from hatmatrix.report.tables import table

__all__ = ["plot_coefficients", "report", "table"]

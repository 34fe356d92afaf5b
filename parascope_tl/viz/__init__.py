"""Views, plots and reports, made from plain text and tables."""

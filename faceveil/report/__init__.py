"""Presentation of audit results: terminal text, the HTML report, plots, LaTeX and CSV files."""

"""The report's tables, figures and page."""

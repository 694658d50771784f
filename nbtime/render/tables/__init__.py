"""Results as tables, for files and reports."""

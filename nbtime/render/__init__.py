"""Results as text, HTML, figures and files."""

"""Everything that touches IPython and ipywidgets."""

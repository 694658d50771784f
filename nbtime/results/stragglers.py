"""Only for notebook.widgets.panel, which should import from `nbtime.results.tree_sweep`."""

from nbtime.results.tree_sweep import worst_first as worst_first

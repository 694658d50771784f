"""Only for capture, which should import `Step` from `nbtime.results.tree`."""

from nbtime.results.tree import Step as Step

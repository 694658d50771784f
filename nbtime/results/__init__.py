"""Results as plain data: numbers, names and conditions, never a tensor or a module."""

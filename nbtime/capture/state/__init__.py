"""Finding what timed code can change, and restoring it afterwards."""

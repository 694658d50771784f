"""Reading a magic's line and cell."""

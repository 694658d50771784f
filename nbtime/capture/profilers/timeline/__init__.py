"""`--timeline`: one run as spans."""

"""`--lines`: the time of each line of the user's code."""

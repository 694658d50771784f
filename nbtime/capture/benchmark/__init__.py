"""Running a program at each point: set-up, first calls, samples and results."""

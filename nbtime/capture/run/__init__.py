"""Taking a program through its points: set-up, first calls, sampling and extra runs."""

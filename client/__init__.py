"""A hospital: its cohorts, its training, and all that may leave it."""

"""The SCDA paper's experiments, on any cohort with sites."""

"""A site on a network: its folder, its cohorts, its processes and their diagnosis."""

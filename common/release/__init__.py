"""A release: heads, their fusion and thresholds, and the fitting of those."""

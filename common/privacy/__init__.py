"""The mathematics of the privacy promise: accounting, clipping, noise and masks."""

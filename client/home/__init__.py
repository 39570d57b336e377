"""Fitting a release to one hospital, on its own machine."""

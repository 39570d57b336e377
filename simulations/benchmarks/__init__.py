"""Benchmarks. Each is run as a module, and prints its figures."""

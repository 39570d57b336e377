"""Whole federations on one machine: scenarios, baselines, reports and benchmarks."""

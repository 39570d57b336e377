"""Slides as pixels: opening them, finding their tissue, and reading it at a true scale."""

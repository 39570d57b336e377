"""Subtyping tasks: their definition, and the built-in ones as TOML files."""

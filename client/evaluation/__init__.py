"""A model against a hospital's own labelled slides."""

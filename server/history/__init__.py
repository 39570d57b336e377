"""The coordinator's records, and how releases descend from one another."""

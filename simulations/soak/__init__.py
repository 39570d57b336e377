"""A real federation on loopback, put through seeded faults."""

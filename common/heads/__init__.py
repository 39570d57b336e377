"""The parts of a model that score a bag."""

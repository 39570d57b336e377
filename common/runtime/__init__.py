"""What every part needs in order to run: errors, limits, seeds, devices and threads."""

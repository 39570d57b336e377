"""The coordinator's cycle: which stage comes next, and with which sites."""

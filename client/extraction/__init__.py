"""From slides to bags."""

"""From a bag to a slide embedding, and the losses on it."""

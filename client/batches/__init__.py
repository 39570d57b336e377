"""Which of a site's slides wait, which are in a batch, and which were taken back."""

"""Records, and the files and databases that hold them."""

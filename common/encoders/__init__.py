"""Image encoders and their text sides."""

"""Image encoders, their text sides, and what makes features comparable."""

"""A model's answers for a hospital's slides, in forms that a pathologist can check."""

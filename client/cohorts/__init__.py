"""Label tables and bags, as they lie in a cohort folder."""

"""A stage under noise, in which the coordinator sees only noised totals."""

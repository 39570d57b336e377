"""What can be asked of a task's patients, and how answers are scored."""

"""The kinds of question."""

from fedslide.common.questions.classes import ClassQuestion

QUESTIONS = {"class": ClassQuestion}
SUBTYPE = QUESTIONS["class"]
"""The kind that every task asks."""

"""The closed-form head alone: one message for each batch, and no training."""

from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.methods.protocol import Method


class Statistics(Method):
    heads = (ClosedFormHead,)

"""The closed-form head alone: one message for each batch, and no training."""

from fedslide.common.methods.protocol import Method


class Statistics(Method):
    network = None
    trains_network = False
    has_closed_form = True
    uses_statistics = True

"""The closed-form head alone: one message for each batch, and no training."""

from fedslide.common.methods.protocol import Method


class Statistics(Method):
    trains_network = False
    uses_statistics = True

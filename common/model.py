"""A release and a network's weights, under the names that methods import."""

from fedslide.common.networks.table import Network
from fedslide.common.release.model import Model

__all__ = ["Model", "Network"]

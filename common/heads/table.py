"""The kinds of head that a model's file may hold."""

from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.linear import LinearHead
from fedslide.common.heads.network import NetworkHead
from fedslide.common.heads.partial import HomeHead, InheritedHead
from fedslide.common.heads.protocol import Head

HEADS: dict[str, type[Head]] = {
    head.kind: head for head in (NetworkHead, ClosedFormHead, LinearHead, HomeHead, InheritedHead)
}

"""CSI as a filter in front of Pseudo-Label."""

from jaxossl.methods.csi.method import Csi

__all__ = ["Csi"]

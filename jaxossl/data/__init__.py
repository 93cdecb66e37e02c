"""Sources to uint8 arrays, and splits. A pool's hidden labels go to evaluation only."""

from jaxossl.data.images import ImageFormat
from jaxossl.data.loading import ImageSet
from jaxossl.data.opening import open_source
from jaxossl.data.protocol import Protocol
from jaxossl.data.sampling import protocol_split
from jaxossl.data.source import Source
from jaxossl.data.split_files import save_split
from jaxossl.data.splits import Split, SplitArrays, open_test, user_split
from jaxossl.data.tables import read_table, write_table

__all__ = [
    "ImageFormat",
    "ImageSet",
    "Protocol",
    "Source",
    "Split",
    "SplitArrays",
    "open_source",
    "open_test",
    "protocol_split",
    "read_table",
    "save_split",
    "user_split",
    "write_table",
]

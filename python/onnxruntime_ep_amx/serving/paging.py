"""Brings mapped weights into memory before the first request."""

import ctypes
import os
from pathlib import Path

_MADV_POPULATE_READ = 22  # Linux before 5.14 refuses it, and the pages then come as they are read.


def page_in(file: Path) -> None:
    """A run reads only its tokens' embeddings, so memory would grow as long as new words come."""
    madvise, name = ctypes.CDLL(None).madvise, os.fsencode(file.resolve())
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, *_, mapped = line.split(maxsplit=5)
        if mapped == name:
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_READ)

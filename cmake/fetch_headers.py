"""Unpack one pinned conda-forge package: no wheel ships the headers that the build needs.

Usage: fetch_headers.py "NAME ==VERSION BUILD" SHA256 FOLDER
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Client, Gateway
from rattler.package_streaming import download_and_extract


async def fetch(package: str, sha256: str, folder: str) -> None:
    # Only headers are used, so one platform's package serves all.
    (records,) = await Gateway().query(["conda-forge"], ["linux-64"], [package], recursive=False)
    await download_and_extract(Client(), records[0].url, Path(folder), bytes.fromhex(sha256))


if __name__ == "__main__":
    asyncio.run(fetch(*sys.argv[1:]))
    # rattler's threads outlive the call, and can crash an interpreter that is shutting down.
    os._exit(0)

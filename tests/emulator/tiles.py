"""The tile unit, driven from a child process of the tests."""

import ctypes
import struct


def config(rows=(16,) * 8, row_bytes=(64,) * 8, palette=1, start_row=0, reserved=b""):
    """The 64 bytes that LDTILECFG reads."""
    row_bytes, rows = ([*sizes, *[0] * 16][:16] for sizes in (row_bytes, rows))
    return struct.pack("<BB14s16H16B", palette, start_row, reserved, *row_bytes, *rows)


def ask_permission():
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    assert ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0

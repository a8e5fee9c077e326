"""A runtime that is older than our headers offers no API of their version."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p

from onnxruntime_ep_amx.running.runtime import get_library_path

STATUS = 0x1234


def table_of(*functions):
    return (c_void_p * len(functions))(*(ctypes.cast(function, c_void_p) for function in functions))


def test_the_message_names_both_versions():
    messages = []
    version = ctypes.create_string_buffer(b"1.20.1")

    @CFUNCTYPE(c_void_p, c_int, c_char_p)
    def create_status(_code, message):
        messages.append(message.decode())
        return STATUS

    api = table_of(create_status)  # The first member of every version's OrtApi.
    get_api = CFUNCTYPE(c_void_p, c_uint32)(lambda n: ctypes.addressof(api) if n <= 20 else None)
    get_version = CFUNCTYPE(c_void_p)(lambda: ctypes.addressof(version))

    library, base = ctypes.CDLL(get_library_path()), table_of(get_api, get_version)
    assert library.RegisterCustomOps(None, base) == STATUS
    assert library.CreateEpFactories(b"amx", base, None, None, None, None) == STATUS
    assert len(messages) == 2
    for message in messages:
        assert "needs ONNX Runtime 1.24" in message and "this is 1.20.1" in message

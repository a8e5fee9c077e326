import os
from importlib.metadata import version

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import notice
from onnxruntime_ep_amx.runtime import get_library_path, selected_isa
from onnxruntime_ep_amx.sessions import default_threads


def info() -> None:
    """Show which back end runs on this machine, and why not a better one."""
    for package in ("onnxruntime-ep-amx", "onnxruntime"):
        print(package, version(package))
    print(f"Library: {get_library_path()}")
    print(f"Threads: {default_threads()}")
    for name, obstacle in _native.isa_report():
        print(f"  {name:9}{f'unavailable: {obstacle}' if obstacle else 'available'}")
    forced = " (set by ORT_AMX_ISA)" if os.getenv("ORT_AMX_ISA") else ""
    print(f"Back end: {selected_isa()}{forced}")
    for message in _native.notices():
        notice(message)

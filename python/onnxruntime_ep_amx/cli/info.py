import json
import os
from importlib.metadata import version
from typing import Annotated

from typer import Option

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import log


def info(as_json: Annotated[bool, Option("--json", help="Print a JSON object.")] = False) -> None:
    """Show which back end runs on this machine, and why not a better one."""
    from onnxruntime_ep_amx.running.resources import default_threads
    from onnxruntime_ep_amx.running.runtime import get_library_path, selected_isa

    versions = {package: version(package) for package in ("onnxruntime-ep-amx", "onnxruntime")}
    forced = bool(os.getenv("ORT_AMX_ISA"))
    if as_json:
        facts = {
            "versions": versions,
            "library": get_library_path(),
            "threads": default_threads(),
            "back_ends": [
                {"name": name, "available": not obstacle, "obstacle": obstacle or None}
                for name, obstacle in _native.isa_report()
            ],
            "back_end": selected_isa(),
            "forced": forced,
            "notices": _native.notices(),
        }
        print(json.dumps(facts, indent=2))
        return
    for package, number in versions.items():
        print(package, number)
    print(f"Library: {get_library_path()}")
    print(f"Threads: {default_threads()}")
    for name, obstacle in _native.isa_report():
        print(f"  {name:9}{f'unavailable: {obstacle}' if obstacle else 'available'}")
    print(f"Back end: {selected_isa()}{' (set by ORT_AMX_ISA)' if forced else ''}")
    for message in _native.notices():
        log.warning(message)

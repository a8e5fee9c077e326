"""A Router of sentence-transformers, which gives queries and documents their own modules."""

from pathlib import Path
from typing import NamedTuple

from onnxruntime_ep_amx.export.metadata.source_model import Settings
from onnxruntime_ep_amx.export.metadata.st_modules import (
    MODULES_FILE,
    SETTINGS_FILE,
    Module,
    list_modules,
    named_module,
)
from onnxruntime_ep_amx.export.sources import ROUTER_FILE, Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE


class Routes(NamedTuple):
    """The modules that each kind of text goes through."""

    query: list[Module]
    document: list[Module]
    text: list[Module]  # One that is neither.


def read_routes(source: Source) -> Routes | None:
    """None unless it is a sparse encoder that starts with a Router."""
    is_sparse = Settings.read(source.folder / SETTINGS_FILE).values.get("model_type")
    if is_sparse != "SparseEncoder" or not (source.folder / MODULES_FILE).is_file():
        return None
    match list_modules(source):
        case [Module("Router" | "Asym") as router, *shared]:
            folder = source.inside(router.path).folder
        case _:
            return None
    config = Settings.read(folder / ROUTER_FILE)
    config = config if config.values else Settings.read(folder / CONFIG_FILE)
    kinds = config.get("types", dict[str, str], {})
    structure = config.get("structure", dict[str, list[str]], {})

    def modules(task: str | None) -> list[Module]:
        names = structure.get(_route(config.part("parameters"), list(structure), task))
        if not names or not kinds.keys() >= set(names):
            raise AmxError(f"{config.where} has no modules for a {task or 'text'}")
        own = (named_module(kinds[it], source, str(Path(router.path, it))) for it in names)
        return [*own, *shared]

    return Routes(modules("query"), modules("document"), modules(None))


def transformer_folder(source: Source) -> str:
    """The subfolder that holds the model, which is "." in all but a routed one."""
    routes = read_routes(source)
    return routes.document[0].path if routes else "."


def _route(parameters: Settings, routes: list[str], task: str | None) -> str | None:
    mappings = parameters.get("route_mappings", dict[str, str], {})
    keys = [(task, "text"), (task, None), (None, "text"), (None, None)]
    mapped = [mappings[str(key)] for key in keys if str(key) in mappings]
    named = [name for name in (task, "text") if name in routes]
    usual = [parameters.get("default_route", str), *routes] if task is None else []
    return next(filter(None, [*mapped, *named, *usual]), None)

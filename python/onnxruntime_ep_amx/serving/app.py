"""The server, as an ASGI application."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.kv_cache import default_mb
from onnxruntime_ep_amx.serving.limits import Limits
from onnxruntime_ep_amx.serving.models import ServedModel, locate
from onnxruntime_ep_amx.serving.paging import page_in
from onnxruntime_ep_amx.stored.folder import WEIGHTS_FILE, StrPath, read_manifest

if TYPE_CHECKING:
    from fastapi import FastAPI


def create_app(
    models: StrPath | Iterable[StrPath],
    *,
    revision: str | None = None,
    api_key: str | None = None,
    allowed_hosts: str | Iterable[str] = (),
    threads: int | None = None,
    max_tokens: int | None = None,
    special_tokens: bool = False,
    kv_cache_mb: float | None = None,
    **limits: int,
) -> "FastAPI":
    """Opens, checks and warms the models, so that the application is ready when it is returned.

    Args:
        models: Each is an exported folder, or a checkpoint's folder or hub name, and may be
            written [NAME=][TASK:]MODEL[@REVISION].
        revision: That of a lone model.
        api_key: Left out, the variable ORT_AMX_API_KEY. Without either, anybody may call.
        allowed_hosts: The names that a request's Host and Origin may have if there is no key,
            beside loopback's. Each is NAME, *.DOMAIN or *.
        threads, max_tokens, special_tokens: As for the task classes.
        kv_cache_mb: For each causal model. Left out, they share a quarter of the memory that the
            process may use, with up to 2,048 each.
        limits: Any of max_body_bytes, max_texts, max_requests, max_queued_tokens,
            max_queued_bytes, max_replies and batch_tokens.
    """
    with needing_the_extra():  # Here, so that this module can be imported without it.
        from fastapi import FastAPI

        from onnxruntime_ep_amx.serving.endpoint import Endpoint
        from onnxruntime_ep_amx.serving.hosts import AllowedHosts
        from onnxruntime_ep_amx.serving.routes import table
        from onnxruntime_ep_amx.serving.service import Service

    checked_limits = Limits(**limits)
    api_key = os.environ.get("ORT_AMX_API_KEY") if api_key is None else api_key
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise AmxError("The API key is empty, or has white space at an end")
    hosts = AllowedHosts([allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)
    arguments = [models] if isinstance(models, str | os.PathLike) else list(models)
    if not arguments:
        raise AmxError("The server needs a model")
    located = locate(arguments, revision)
    names = [each.name for each in located]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise AmxError(f"Two models are named {repeated[0]}: write one as NAME=MODEL")
    caches = sum(read_manifest(each.folder).causal for each in located)
    settings = {
        "threads": threads,
        "max_tokens": max_tokens,
        "special_tokens": special_tokens,
        "kv_cache_mb": default_mb(max(caches, 1)) if kv_cache_mb is None else kv_cache_mb,
    }
    served = [ServedModel(each, settings, shares_cores=len(located) > 1) for each in located]
    for each in located:
        page_in(each.folder / WEIGHTS_FILE)

    app = FastAPI(title="onnxruntime-ep-amx", openapi_url=None)
    app.state.service = service = Service(served, checked_limits)
    paths = [(route.path, route) for route in table.ROUTES]
    # A client that can only be given a URL names its model there.
    paths += [(route.prefixed_path, route) for route in table.ROUTES if route.prefixed_path]
    for path, route in paths:
        endpoint = Endpoint(route, service, api_key, hosts)
        app.router.add_route(path, endpoint, [route.method])  # type: ignore[arg-type]
    for code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        app.add_exception_handler(code, table.no_such_route)
    return app


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"The server needs {error.name}: pip install 'onnxruntime-ep-amx[serve]'"
        raise AmxError(message) from error

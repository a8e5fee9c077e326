from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.serving.limits import SHUTDOWN_SECONDS, Limits
from onnxruntime_ep_amx.serving.shutdown import limit_shutdown


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="[NAME=][TASK:]MODEL[@REVISION]...",
            help="Exported folders, or checkpoints' folders or hub names.",
        ),
    ],
    revision: options.Revision = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="ORT_AMX_API_KEY", help="What clients must send as Bearer."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            envvar="ORT_AMX_ALLOW_HOST",
            help="A Host or Origin that a server with no key answers, beside loopback's.",
        ),
    ] = None,
    max_body_bytes: Annotated[
        int, Option(min=1, metavar="N", help="In one request.")
    ] = Limits.max_body_bytes,
    max_texts: Annotated[
        int, Option(min=1, metavar="N", help="In one request.")
    ] = Limits.max_texts,
    max_requests: Annotated[
        int, Option(min=1, metavar="N", help="Accepted and not yet answered.")
    ] = Limits.max_requests,
    max_queued_tokens: Annotated[
        int, Option(min=1, metavar="N", help="In those requests together.")
    ] = Limits.max_queued_tokens,
    max_queued_bytes: Annotated[
        int, Option(min=1, metavar="N", help="In their bodies, results and replies together.")
    ] = Limits.max_queued_bytes,
    max_replies: Annotated[
        int, Option(min=1, metavar="N", help="That a model generates at once.")
    ] = Limits.max_replies,
    batch_tokens: Annotated[
        int, Option(min=1, metavar="N", help="Fewer shorten the wait behind a long request.")
    ] = Limits.batch_tokens,
    shutdown_seconds: Annotated[
        float, Option(min=0, max=86400, metavar="N", help="From SIGTERM to the end, at most.")
    ] = SHUTDOWN_SECONDS,
    max_tokens: options.MaxTokens = None,
    special_tokens: options.SpecialTokens = False,
    kv_cache_mb: options.KvCacheMb = None,
    threads: options.Threads = None,
) -> None:
    """Serve models over HTTP, to clients of OpenAI, Cohere and text-embeddings-inference."""
    begin_shutdown = limit_shutdown(shutdown_seconds)
    from onnxruntime_ep_amx.serving.app import create_app, needing_the_extra

    with needing_the_extra():
        from onnxruntime_ep_amx.serving import listening

    with listening.bind(host, port) as bound:
        own_name = [host] if listening.is_loopback(bound) else []
        app = create_app(
            models,
            revision=revision,
            api_key=api_key,
            allowed_hosts=[*(allow_host or []), *own_name],
            threads=threads,
            max_tokens=max_tokens,
            special_tokens=special_tokens,
            kv_cache_mb=kv_cache_mb,
            max_body_bytes=max_body_bytes,
            max_texts=max_texts,
            max_requests=max_requests,
            max_queued_tokens=max_queued_tokens,
            max_queued_bytes=max_queued_bytes,
            max_replies=max_replies,
            batch_tokens=batch_tokens,
        )
        listening.serve(app, bound, has_key=api_key is not None, on_signal=begin_shutdown)

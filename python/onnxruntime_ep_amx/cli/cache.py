from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.messages import AmxError, log


def cache(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Only this one.", show_default=False)
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them. Their sources stay.")] = False,
) -> None:
    """List the models that were exported or optimized on their first use."""
    from onnxruntime_ep_amx.stored import cache
    from onnxruntime_ep_amx.tools.terminal import print_table

    entries = cache.entries()
    if model is not None:
        names = model, str(Path(model).expanduser().absolute())
        if not (entries := [entry for entry in entries if entry.name in names]):
            raise AmxError(f"{model} is not in the cache: `ort-amx cache` lists what is")
    sizes = [entry.size / 1e6 for entry in entries]
    total = f"{len(entries)} model{'s' * (len(entries) != 1)}, {sum(sizes):,.0f} MB"
    if not clear:
        rows = [
            [entry.name, entry.facts.get("task"), f"{size:,.0f}", entry.folder.name]
            for entry, size in zip(entries, sizes, strict=True)
        ]
        if rows:
            print_table(["model", "task", "MB", "folder"], rows)
        log.info(f"{total}, in {cache.cache_folder()}")
        return
    if model is None:
        cache.clear()
    for entry in entries:
        cache.remove(entry.folder)
    log.info(f"Deleted {total}")

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxruntime_ep_amx.messages import AmxError, log


def cache(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Only this one.", show_default=False)
    ] = None,
    clear: Annotated[
        bool,
        Option("--clear", help="Delete them. A MODEL that is named then gets its newest revision."),
    ] = False,
) -> None:
    """List the models that were exported or optimized on their first use."""
    from onnxruntime_ep_amx.stored import cache
    from onnxruntime_ep_amx.stored.revisions import Revisions, commit_of
    from onnxruntime_ep_amx.terminal import print_table

    entries = cache.entries()
    if model is not None:
        names = model, str(Path(model).expanduser().absolute())
        entries = [entry for entry in entries if entry.name in names]
        if not (entries or Revisions(model).first_used):
            raise AmxError(f"{model} is not in the cache: `ort-amx cache` lists what is")
    sizes = [entry.size / 1e6 for entry in entries]
    total = f"{len(entries)} model{'s' * (len(entries) != 1)}, {sum(sizes):,.0f} MB"
    if not clear:
        rows = [
            [
                entry.name,
                entry.facts.get("task"),
                (commit_of(entry) or "")[:7],
                f"{size:,.0f}",
                entry.folder.name,
            ]
            for entry, size in zip(entries, sizes, strict=True)
        ]
        if rows:
            print_table(["model", "task", "revision", "MB", "folder"], rows)
        log.info(f"{total}, in {cache.cache_folder()}")
        return
    # Freeing the disk moves no model: this first saves the commits that only entries know.
    revisions = [Revisions(name) for name in {entry.name for entry in entries}]
    if model is None:
        cache.clear()
    for entry in entries:
        cache.remove(entry.folder)
    log.info(f"Deleted {total}")
    if model is not None:
        Revisions(model).forget()
    elif any(each.first_used for each in revisions):
        log.info("Hub models keep their revisions. `ort-amx cache MODEL --clear` forgets one")

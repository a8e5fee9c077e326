import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.messages import AmxError, log


def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="A text to continue; - is stdin.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Answer PROMPT as a user's message, in the chat template.")
    ] = False,
    conversation: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON list of messages, to go before PROMPT.")
    ] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[
        float, Option(metavar="X", help="Sample among the likeliest that add up to X.")
    ] = 1,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this; one flag for each.")
    ] = None,
    special_tokens: options.SpecialTokens = False,
    max_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="For prompt and reply.", show_default="the export's"),
    ] = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
    kv_cache_mb: options.KvCacheMb = None,
) -> None:
    """Continue a text, or answer a conversation."""
    from onnxruntime_ep_amx.tasks.generate import Generator

    given = _prompt(prompt, chat, conversation)
    generator = Generator(
        model,
        revision=revision,
        threads=threads,
        max_tokens=max_tokens,
        special_tokens=special_tokens,
        kv_cache_mb=kv_cache_mb,
    )
    pieces = generator.stream(given, max_new_tokens, temperature, top_p, seed, stop)
    if sys.stdout.isatty():
        _show(pieces)
    else:
        for piece in pieces:
            print(piece, end="", flush=True)
        print()


def _show(pieces: Iterable[str]) -> None:
    """On a terminal, where a warning must not land in the middle of the reply's line."""
    from onnxruntime_ep_amx.terminal import printable

    is_line_open = False

    def end_line(_record: object = None) -> bool:
        nonlocal is_line_open
        if is_line_open:
            print(flush=True)
        is_line_open = False
        return True

    log.addFilter(end_line)
    try:
        for piece in pieces:
            print(printable(piece), end="", flush=True)
            is_line_open = not piece.endswith("\n")
    finally:
        log.removeFilter(end_line)
        end_line()


def _prompt(text: str | None, chat: bool, conversation: Path | None) -> str | list[Any]:
    if text == "-":
        text = sys.stdin.buffer.read().decode(errors="surrogateescape")
    turn = [] if text is None else [{"role": "user", "content": text}]
    if conversation:
        return [*_messages(conversation), *turn]
    if text is None:
        raise AmxError("Give a PROMPT (- for standard input), or --conversation FILE")
    return turn if chat else text


def _messages(file: Path) -> list[Any]:
    try:
        messages = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AmxError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise AmxError(f'{file} must hold a list of {{"role": ..., "content": ...}}')
    return messages

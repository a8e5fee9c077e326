import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.prompting import read_text
from onnxruntime_ep_amx.messages import AmxError, log

if TYPE_CHECKING:
    from onnxruntime_ep_amx.generation.completion import Stream


def _json_option(help: str) -> Any:
    return Option(metavar="FILE|JSON", help=help)


def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="A text to continue; - is stdin.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Answer PROMPT as a user's message, in the chat template.")
    ] = False,
    conversation: Annotated[
        str | None, _json_option("A list of messages, to go before PROMPT.")
    ] = None,
    schema: Annotated[str | None, _json_option("A JSON Schema that the answer fits.")] = None,
    tools: Annotated[str | None, _json_option("A list of functions that it may call.")] = None,
    tool_choice: Annotated[str, Option(metavar="auto|required|none|NAME")] = "auto",
    parallel_tool_calls: Annotated[bool, Option(help="Allow several calls in a reply.")] = True,
    template_variables: Annotated[
        str | None, _json_option('For the chat template, as {"enable_thinking": false}.')
    ] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[
        float, Option(metavar="X", help="Sample among the likeliest that add up to X.")
    ] = 1,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample among the N likeliest.")] = None,
    min_p: Annotated[
        float | None, Option(metavar="X", help="Sample among those X times as likely as the best.")
    ] = None,
    presence_penalty: Annotated[float, Option(metavar="X", help="For a token's first use.")] = 0,
    frequency_penalty: Annotated[float, Option(metavar="X", help="For each of its uses.")] = 0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this; one flag for each.")
    ] = None,
    input: options.Input = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of prompts.", show_default="text")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="TEXT", help="Each row's prompt, with {COLUMN} for its cells.")
    ] = None,
    template_file: options.TemplateFile = None,
    output: options.Output = None,
    output_format: options.OutputFormat = None,
    encoding: options.Encoding = "utf-8",
    quoting: options.Quoting = None,
    header_line: options.HeaderLine = None,
    sheet: options.Sheet = None,
    resume: options.Resume = False,
    ray: options.Ray = None,
    special_tokens: options.SpecialTokens = False,
    max_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="For prompt and reply.", show_default="the export's"),
    ] = None,
    revision: options.Revision = None,
    threads: options.Threads = None,
    kv_cache_mb: options.KvCacheMb = None,
) -> None:
    """Continue a text or answer a conversation, or do so for each row of a file."""
    from onnxruntime_ep_amx.tasks.generate import Generator

    settings: dict[str, Any] = {
        "threads": threads,
        "max_tokens": max_tokens,
        "special_tokens": special_tokens,
        "kv_cache_mb": kv_cache_mb,
    }
    chosen: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop,
        "schema": _read_json(schema),
        "tools": _read_json(tools),
        "tool_choice": tool_choice,
        "parallel_tool_calls": parallel_tool_calls,
        "template_variables": _read_json(template_variables),
    }
    earlier, template = _messages(conversation), read_text("template", template, template_file)
    if not input:
        if column or template or output or output_format or resume or ray:
            raise AmxError(
                "--column, --template, --resume, --ray and an output go with --input FILE"
            )
        given = _prompt(prompt, chat, earlier)
        return _print(Generator(model, revision=revision, **settings).stream(given, **chosen))

    from onnxruntime_ep_amx.jobs.run import Destination, run_job
    from onnxruntime_ep_amx.jobs.scoring import Scoring

    if prompt is not None:
        raise AmxError("Give either PROMPT or --input FILE. For the file's rows, give --template")
    if output_format and (output or not output_format.is_text):
        raise AmxError("--output-format is for standard output, and is csv, tsv or jsonl")
    chosen |= {"template": template, "chat": chat, "conversation": earlier}
    scoring = Scoring.of("generate", model, revision, **settings, **chosen)
    columns = scoring.task.input_columns(scoring.options, column or "text")
    if column and column not in columns:
        raise AmxError("--column names the template's {text}, and it has none")
    named = [] if columns == ["text"] and not column else columns
    spec = scoring.input_spec(input, named, None, encoding, quoting, header_line, sheet)
    return run_job(scoring, spec, Destination(output, output_format, resume), ray)


def _print(stream: "Stream") -> None:
    """The answer as it comes, and then each call as a line of JSON."""

    def pieces() -> Iterable[str]:
        yield from stream
        reply = stream.reply()
        for index, call in enumerate(reply.tool_calls):
            yield "\n" * bool(reply or index) + json.dumps(call._asdict(), ensure_ascii=False)

    if sys.stdout.isatty():
        _show(pieces())
    else:
        for piece in pieces():
            print(piece, end="", flush=True)
        print()
    stream.reply().check_complete()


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


def _prompt(text: str | None, chat: bool, earlier: list[Any] | None) -> str | list[Any]:
    if text == "-":
        text = sys.stdin.buffer.read().decode(errors="surrogateescape")
    turn = [] if text is None else [{"role": "user", "content": text}]
    if earlier is not None:
        return [*earlier, *turn]
    if text is None:
        raise AmxError("Give a PROMPT (- for standard input), --conversation FILE or --input FILE")
    return turn if chat else text


def _messages(given: str | None) -> list[Any] | None:
    if given is None:
        return None
    messages = _read_json(given)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise AmxError(f'{given:.80} must hold a list of {{"role": ..., "content": ...}}')
    return messages


def _read_json(given: str | None) -> Any:
    """From a file, unless the argument itself is an object or a list."""
    if given is None:
        return None
    is_inline = given.lstrip().startswith(("{", "[")) and not given.endswith(".json")
    try:
        return json.loads(given if is_inline else Path(given).read_bytes())
    except (ValueError, RecursionError) as error:
        raise AmxError(f"{given:.80} is not valid JSON: {error}") from error

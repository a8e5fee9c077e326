"""A task's command, made from its file: it scores the texts that it is given, or a file's rows."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from onnxruntime_ep_amx.cli import options
from onnxruntime_ep_amx.cli.prompting import listed, read_text
from onnxruntime_ep_amx.jobs.file_rows import typed_files
from onnxruntime_ep_amx.jobs.formats import content_suffix, format_of
from onnxruntime_ep_amx.jobs.run import Destination, run_job
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.jobs.typed_texts import score_typed
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import declared_task
from onnxruntime_ep_amx.task_table import PAIR, TASKS
from onnxruntime_ep_amx.tasks import load_task
from onnxruntime_ep_amx.tasks.base.options import Flag
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.terminal import printable


def task_command(name: str) -> Callable[..., None]:
    """The command also runs the tasks that name it, and has the flags of all."""
    names = [name, *(other for other, entry in TASKS.items() if entry.command == name)]
    tasks = {each: load_task(each) for each in names}

    def command(
        model: options.Model,
        input: options.Input = None,
        output: options.Output = None,
        output_format: options.OutputFormat = None,
        keep: options.Keep = None,
        encoding: options.Encoding = "utf-8",
        quoting: options.Quoting = None,
        header_line: options.HeaderLine = None,
        sheet: options.Sheet = None,
        resume: options.Resume = False,
        special_tokens: options.SpecialTokens = False,
        max_tokens: options.MaxTokens = None,
        revision: options.Revision = None,
        threads: options.Threads = None,
        kv_cache_mb: options.KvCacheMb = None,
        ray: options.Ray = None,
        **own: Any,
    ) -> None:
        texts, query = own["texts"], own.get("query")
        destination = Destination(output, output_format, resume, listed(keep) if keep else ())
        file = next(filter(_names_a_file, [*(texts or []), query or ""]), None)
        _check(texts or [], file, input, destination, ray)
        task = tasks[_choose(names, own.get("task"), model, revision)]
        _refuse_other_flags(task, tasks, own)
        if file and not task.SUFFIXES:
            hint = f"To score its rows, use --input {file}"
            log.warning(printable(f"{file} is taken as a text. {hint}"))
        scoring = Scoring.of(
            task.NAME,
            model,
            revision,
            query,
            special_tokens=special_tokens,
            max_tokens=max_tokens,
            threads=threads,
            kv_cache_mb=kv_cache_mb,
            **{key: _value(key, flag, own) for key, _, flag, _ in _flags(task)},
        )
        if task.SUFFIXES and not input:
            files = typed_files(texts, task.SUFFIXES)
            return run_job(scoring, scoring.input_spec(files[0])._replace(files=files), destination)
        if not input:
            return score_typed(scoring, texts, destination)
        columns = own["column"] or []
        columns = [columns] if isinstance(columns, str) else columns
        reading = own.get("query_column"), encoding, quoting, header_line, sheet
        return run_job(scoring, scoring.input_spec(input, columns, *reading), destination, ray)

    model, *shared, _ = signature(command).parameters.values()
    parameters = [it.replace(kind=Parameter.KEYWORD_ONLY) for it in (model, *shared)]
    parameters[1:1] = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[type, info])
        for key, type, info, default in (*_input_parameters(tasks[name]), *_all_flags(tasks))
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command


_Parameter = tuple[str, Any, Any, Any]  # Its name, its type, what Typer is told, and its default.


def _input_parameters(task: type[AnyTask]) -> Iterator[_Parameter]:
    if query := task.QUERY:
        help = f"For all rows. Left out, each has its own {query}."
        yield "query", str | None, Argument(metavar=query.upper(), help=help), None
        help = "The column that holds it then."
        column = Option(f"--{query}-column", metavar="NAME", help=help, show_default=query)
        yield "query_column", str | None, column, None
    yield "texts", list[str] | None, Argument(metavar=task.COLUMN.upper()), None
    takes_two = PAIR in TASKS[task.NAME].forms and not query
    help = f"The column of {task.COLUMN}s{'; twice for pairs' * takes_two}."
    column = Option(metavar="NAME", help=help, show_default=task.COLUMN)
    yield "column", list[str] | None if takes_two else str | None, column, None


def _flags(task: type[AnyTask]) -> Iterator[tuple[str, Any, Flag, Any]]:
    for field in (*fields(task.SETTINGS), *fields(task.OPTIONS)):
        match get_args(field.type):
            case [type, Flag() as flag]:
                yield field.name, type, flag, field.default


def _flag_parameters(task: type[AnyTask]) -> Iterator[_Parameter]:
    for key, type, flag, default in _flags(task):
        names = [f"--{key.replace('_', '-')}"] * (default is False)  # With no --no-NAME.
        option = Option(*names, help=flag.help, metavar=flag.metavar, min=flag.min)
        yield key, list[str] | None if flag.item else type, option, default
        if flag.file_help:
            yield f"{key}_file", Path | None, Option(metavar="FILE", help=flag.file_help), None


def _all_flags(tasks: Mapping[str, type[AnyTask]]) -> Iterator[_Parameter]:
    """Where two tasks have a flag of one name, the first one's help counts."""
    flags: dict[str, _Parameter] = {}
    for task in tasks.values():
        for parameter in _flag_parameters(task):
            flags.setdefault(parameter[0], parameter)
    yield from flags.values()
    if len(tasks) > 1:
        option = Option(metavar="|".join(tasks), show_default="the model's")
        yield "task", str | None, option, None


def _choose(names: list[str], given: str | None, model: str, revision: str | None) -> str:
    if given is None:
        declared = declared_task(model, revision) if len(names) > 1 else None
        if declared in names:
            return declared
        reads_text = declared not in TASKS or bool(TASKS[declared].forms)
        return next((it for it in names if bool(TASKS[it].forms) == reads_text), names[0])
    if given not in names:
        raise AmxError(f"--task must be one of {', '.join(names)}, not {given!r}")
    return given


def _refuse_other_flags(
    task: type[AnyTask], tasks: Mapping[str, type[AnyTask]], given: Mapping[str, Any]
) -> None:
    known = {"task", *(key for key, *_ in _flag_parameters(task))}
    for key, _, _, default in _all_flags(tasks):
        if key not in known and given[key] != default:
            flag = f"--{'no-' * (default is True)}{key.replace('_', '-')}"
            raise AmxError(f"{flag} does not apply to this model, whose task is {task.NAME}")


def _value(key: str, flag: Flag, given: dict[str, Any]) -> object:
    if flag.file_help:
        return read_text(key, given[key], given[f"{key}_file"])
    if flag.item:
        return tuple(map(flag.item, listed(given[key]))) if given[key] else None
    return given[key]


def _check(
    texts: list[str], file: str | None, input: Path | None, to: Destination, ray: str | None
) -> None:
    """`file` is a text that looks like the name of one."""
    if bool(texts) == bool(input):
        hint = ", with a pattern in quotes: --input 'parts/*.csv'" if file else ""
        raise AmxError(f"Give either texts or --input FILE (- for standard input){hint}")
    if texts and (to.resume or ray):
        raise AmxError("--resume and --ray go with --input FILE")
    if to.format and (to.path or not to.format.is_text):
        raise AmxError("--output-format is for standard output, and is csv, tsv or jsonl")


def _names_a_file(text: str) -> bool:
    """An existing one with a suffix, or a mistyped table. Unlike Path's, this test cannot raise."""
    suffix = content_suffix(Path(text))
    is_table = format_of(suffix) is not None and " " not in text
    return is_table or (bool(suffix) and os.path.isfile(text))  # noqa: PTH113

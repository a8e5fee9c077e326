"""The pickle of a PyTorch state dict, read as data.

Unpickling calls whatever a file names. This follows the opcodes itself, imports and calls nothing,
and knows only the names that describe tensors.
"""

import pickletools
from dataclasses import dataclass
from typing import Any, BinaryIO

from onnxruntime_ep_amx.messages import AmxError

# For each class of storage, safetensors' name of its type, and the bytes of one element.
_STORAGES = {
    "torch.DoubleStorage": ("F64", 8),
    "torch.FloatStorage": ("F32", 4),
    "torch.HalfStorage": ("F16", 2),
    "torch.BFloat16Storage": ("BF16", 2),
    "torch.LongStorage": ("I64", 8),
    "torch.IntStorage": ("I32", 4),
    "torch.ShortStorage": ("I16", 2),
    "torch.CharStorage": ("I8", 1),
    "torch.ByteStorage": ("U8", 1),
    "torch.BoolStorage": ("BOOL", 1),
}
_DICT = "collections.OrderedDict"
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MOST_AXES = 8


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    item_size: int
    size: int  # In elements, as are a view's offset and strides.

    @property
    def bytes(self) -> int:
        return self.size * self.item_size


@dataclass(frozen=True)
class View:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """From its first element to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0


@dataclass(frozen=True)
class _Name:
    path: str


def read_pickle(stream: BinaryIO) -> Any:
    """The next pickle's value, with a View for each tensor. A damaged one raises ValueError."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except LookupError as error:
        raise ValueError("its pickle refers to something that is not there") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        push, pop = self.stack.append, self.stack.pop
        match opcode:
            case _ if opcode in _LITERALS:
                push(argument)
            case _ if opcode in _TUPLES:
                push(tuple(self.pop_from(len(self.stack) - _TUPLES[opcode])))
            case "NEWTRUE" | "NEWFALSE":
                push(opcode == "NEWTRUE")
            case "EMPTY_DICT":
                push({})
            case "EMPTY_LIST":
                push([])
            case "MARK":
                self.marks.append(len(self.stack))
            case "TUPLE":
                push(tuple(self.pop_from(self.marks.pop())))
            case "APPEND" | "APPENDS":
                items = [pop()] if opcode == "APPEND" else self.pop_from(self.marks.pop())
                self.top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                start = len(self.stack) - 2 if opcode == "SETITEM" else self.marks.pop()
                items = self.pop_from(start)
                self.top(dict).update(_named(list(zip(items[::2], items[1::2], strict=True))))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self.memo[argument])
            case "GLOBAL":
                push(_name(argument.split(" ")))
            case "STACK_GLOBAL":
                push(_name(self.pop_from(len(self.stack) - 2)))
            case "BINPERSID":
                push(_storage(pop()))
            case "REDUCE":
                push(_call(*self.pop_from(len(self.stack) - 2)))
            case "BUILD":  # A state dict's attribute _metadata, with the versions of its modules.
                pop()
                self.top(dict)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the opcode {opcode}, which no tensor needs")

    def pop_from(self, start: int) -> list[Any]:
        if start < 0:
            raise IndexError(start)
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise ValueError(f"its pickle adds to something that is no {kind.__name__}")
        return self.stack[-1]


def _named(pairs: list[Any]) -> dict[str, Any]:
    named = {}
    for pair in pairs:
        match pair:
            case str(key), value:
                named[key] = value
            case _:
                raise ValueError("it has a key that is no name")
    return named


def _name(parts: list[Any]) -> _Name:
    path = ".".join(part if isinstance(part, str) else "?" for part in parts)
    if path not in (*_STORAGES, _DICT, _TENSOR, *_PARAMETERS):
        raise AmxError(
            f"it names {path[:100]!r}. Only tensors are read, and none of it was run. If you trust "
            "it, load it with PyTorch, and save the model as safetensors"
        )
    return _Name(path)


def _storage(reference: Any) -> Storage:
    match reference:
        # The old format adds the part of another storage that this one is, if any.
        case ("storage", _Name(path), str(key), _, int(size), *part) if (
            path in _STORAGES and size >= 0 and part in ([], [None])
        ):
            return Storage(key, *_STORAGES[path], size)
    raise ValueError("its pickle refers to something that is no storage")


def _call(function: Any, arguments: Any) -> Any:
    """What a function of one of the known names would return."""
    match function, arguments:
        case _Name(path), () if path == _DICT:
            return {}
        case _Name(path), (list(pairs),) if path == _DICT:  # As Python 2 wrote one.
            named = _named(pairs)
            pairs.clear()  # Or else a short file could have one long list copied without end.
            return named
        case _Name(path), (View() as view, *_) if path in _PARAMETERS:
            return view
        # A seventh argument would say that the values are negated or conjugated.
        case _Name(path), (Storage() as storage, offset, tuple(shape), tuple(strides), _, _) if (
            path == _TENSOR and len(shape) == len(strides) <= _MOST_AXES
        ):
            view = View(storage, offset, shape, strides)
            numbers = (offset, *shape, *strides)
            is_sound = all(type(number) is int and 0 <= number < 2**48 for number in numbers)
            if not is_sound or offset + view.span > storage.size:
                raise ValueError("a tensor lies outside its storage")
            return view
    raise ValueError("its pickle makes something that is no plain tensor")

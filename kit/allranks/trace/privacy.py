"""The one rule for a user's text: it is described, and never quoted.

Any string may be a token, and verdicts end up in notebooks, logs and CI. So whatever turns a user's value into words
for a trace or a verdict does that through this module.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import numbers
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import PurePath

from allranks.english import counted

_MARKED = re.compile(r"(.*) #[0-9a-f]+")
_SEPARATORS = re.compile(r"[_./~:() -]+")
_PART_OF_NAME = re.compile(
    r"\w{0,6}|[A-Z]{1,12}"
    # Words, with at most one acronym and number among them, such as OptimizedLSTMCell or Conv2DTranspose.
    r"|[a-z]{0,20}([A-Z][a-z]{2,20}){0,5}[A-Z]{0,5}(\d{1,4}[A-Za-z]?)?([A-Z][a-z]{2,20}){0,2}"
)
_MOST_PARTS = 12
# A string, which may have been cut short, or else a word that follows a path's first.
_PART_OF_PATH = re.compile(r"""b?(['"])((?:\\.|(?!\1).)*)\1?|(?<=[.\[(=, ])[^\W\d]\w*""")
_NUMPY_TYPE = re.compile(r"[<>|][a-zA-Z]\d*")
_ATTRIBUTES = re.compile(r"(frontend_attributes|backend_config)=\{")
_TEXT_ATTRIBUTE = re.compile(r'(?<![\w.])(?!_?xla)(\w+ ?= ?)"((?:\\.|[^"\\])*+)"')  # XLA's own are left as they are
_MOST_ITEMS = 8

_key = b""


def use_key(secret: str) -> None:
    """Give the marks a secret that all ranks share, and that no trace holds."""
    global _key
    _key = hashlib.blake2b(secret.encode()).digest()


def describe(text: str | bytes) -> str:
    """Say how long a text is, and nothing of its content."""
    if isinstance(text, bytes):
        return _size(text)
    if not text:
        return "an empty string"
    return f"a string of {_size(text)}"


def marked(text: str | bytes) -> str:
    """Describe a text, with a mark that shows which ranks agree. `without_marks` puts those into words."""
    return f"{describe(text)} #{_mark(text)}"


def without_marks(texts: Mapping[int, str]) -> dict[int, str]:
    """Take the marks out of what the ranks say of one value. Unequal texts of one length are numbered instead."""
    versions: dict[str, list[str]] = defaultdict(list)
    for text in dict.fromkeys(texts.values()):
        if match := _MARKED.fullmatch(text):
            versions[match[1]].append(text)
    words = {}
    for description, own in versions.items():
        for number, text in enumerate(own, 1):
            words[text] = description
            if len(own) > 1:
                words[text] += f" (version {number})"
    return {rank: words.get(text, text) for rank, text in texts.items()}


def conceal(text: str | bytes) -> str:
    """Give what takes the place of a text within a longer line, such as a path or a flag."""
    return f"<{_size(text)} #{_mark(text)}>"


def is_name(key: str) -> bool:
    """Whether a key or an attribute is a few words and small numbers, such as `Dense_0` or `mlp/~/linear_1`.

    Verdicts call arrays by such keys, as they call them by their variables. Any other key is data.
    """
    parts = _SEPARATORS.split(key)
    return len(parts) <= _MOST_PARTS and all(map(_PART_OF_NAME.fullmatch, parts))


def public_name(name: str) -> str:
    """What the user has called something, such as a thread, concealed unless it looks like a name."""
    if is_name(name):
        return name
    return conceal(name)


def public_path(path: str) -> str:
    """A path such as `grads['dense'].kernel`, without the keys that are data."""

    def public(part: re.Match[str]) -> str:
        is_quoted = bool(part[1])
        text = part[2] if is_quoted else part[0]
        if is_name(text) or _NUMPY_TYPE.fullmatch(text):
            return part[0]
        return conceal(text)

    return _PART_OF_PATH.sub(public, path)


def public_instruction(line: str) -> str:
    """A line of HLO, without the texts that came from `set_xla_metadata` or the attributes of a foreign call."""
    if '"' not in line:
        return line
    start = _ATTRIBUTES.search(line)
    if not start:
        return line
    rest = _TEXT_ATTRIBUTE.sub(lambda found: f'{found[1]}"{public_name(found[2])}"', line[start.end() :])
    return line[: start.end()] + rest


def spell(value: object) -> str:
    """Write a value without its texts. Use it in place of `repr`, which may print anything that an object holds."""
    if isinstance(value, str | bytes) and not isinstance(value, enum.Enum):
        return describe(value)
    return _spell(value, depth=3)


def _spell(value: object, depth: int) -> str:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return public_path(f"{kind.__name__}.{value.name}")
    if isinstance(value, str | bytes | bytearray):
        return f"<{_size(value)}>"
    if isinstance(value, PurePath):
        return f"{kind.__name__}(<{_size(os.fspath(value))}>)"
    if isinstance(name := getattr(value, "__name__", None), str) and callable(value):
        return name
    if _has_safe_repr(value):
        return public_path(str(value))
    return _spell_container(value, depth)


def _spell_container(value: object, depth: int) -> str:
    """Write the first items or fields of a value, in its brackets."""
    kind, shown = type(value), ["..."]
    if depth:
        shown = list(islice(_parts(value, depth - 1), _MOST_ITEMS + 1))
    if len(shown) > _MOST_ITEMS:
        shown[-1] = "..."
    inside = ", ".join(shown)
    if kind is tuple:
        if depth and len(shown) == 1:
            inside += ","
        return f"({inside})"
    if kind is list:
        return f"[{inside}]"
    if kind is dict:
        return f"{{{inside}}}"
    return f"{kind.__name__}({inside})"


def _has_safe_repr(value: object) -> bool:
    """Whether it is a number, a dtype or a sharding. A subclass of the user's may print more."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package == "builtins":
        return value is None or isinstance(value, numbers.Number | range)
    if package in ("numpy", "ml_dtypes"):
        return isinstance(value, numbers.Number) or kind.__name__.endswith(("DType", "bool", "bool_", "bfloat16"))
    return package in ("jax", "jaxlib") and kind.__name__.endswith(("P", "PartitionSpec", "Mesh", "Sharding"))


def _parts(value: object, depth: int) -> Iterable[str]:
    if isinstance(value, Mapping):
        return (f"{_spell_key(key, depth)}: {_spell(item, depth)}" for key, item in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, value))
    elif isinstance(value, set | frozenset):
        return sorted(_spell(item, depth) for item in islice(value, 1000))  # each rank has an order of its own
    elif isinstance(value, tuple | list):
        return (_spell(item, depth) for item in value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.repr}
    else:
        fields = getattr(value, "__dict__", {})
    return (f"{name}={_spell(item, depth)}" for name, item in fields.items() if is_name(name) and name[:1] != "_")


def _spell_key(key: object, depth: int) -> str:
    if type(key) is str and is_name(key):
        return repr(key)
    return _spell(key, depth)


def _size(text: str | bytes | bytearray) -> str:
    unit = "character" if isinstance(text, str) else "byte"
    return counted(len(text), unit)


def _mark(text: str | bytes) -> str:
    """Hash a text. With the key, nobody can test a guess against that. Without, one guess in 256 fits."""
    if isinstance(text, str):
        text = text.encode(errors="backslashreplace")
    return hashlib.blake2b(text, key=_key, digest_size=4 if _key else 1).hexdigest()

"""The messages of kvrelay.v1, from the descriptor set that hatch_build.py compiles."""

import re
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kvrelay.errors import InvalidArgumentError

Proto: TypeAlias = Any

_pool = descriptor_pool.DescriptorPool()
_compiled = resources.files("kvrelay").joinpath("protocol.binpb").read_bytes()
_files = descriptor_pb2.FileDescriptorSet.FromString(_compiled).file
for _file in _files:
    _pool.Add(_file)
# All are made now and kept: protobuf 4 crashes on a message whose class is missing.
_classes = message_factory.GetMessageClassesForFiles([file.name for file in _files], _pool)


def message_class(name: str) -> Any:
    return _classes[f"kvrelay.v1.{name}"]


def find_method(service: str, name: str) -> Any:
    return _pool.FindServiceByName(f"kvrelay.v1.{service}").methods_by_name[name]


def enum_value(enum: str, word: str) -> int:
    """The value whose name ends in `word`: ("DType", "f16") gives D_TYPE_F16."""
    values = _pool.FindEnumTypeByName(f"kvrelay.v1.{enum}").values
    numbers: dict[str, int] = {_word(value): value.number for value in values if value.number}
    if word not in numbers:
        raise InvalidArgumentError(f"{word!r} is no {enum}; use one of {', '.join(numbers)}")
    return numbers[word]


def enum_word(message: Proto, field: str) -> Any:
    """Returns the word for an enum field, or None if its value is unspecified or unknown."""
    number = getattr(message, field)
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return _word(values[number]) if number and number in values else None


def _word(value: Any) -> str:
    """A value's name without that of its enum, such as "tool_calls"."""
    num_enum_words = len(re.findall("[A-Z]", value.type.name))
    return str(value.name).split("_", num_enum_words)[-1].lower()

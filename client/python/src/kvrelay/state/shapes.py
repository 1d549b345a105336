"""What one layer keeps: keys and values, a recurrent state, or nothing."""

import math
from dataclasses import asdict, dataclass
from typing import TypeAlias

MAX_LAYERS = 2**14
# A recurrent layer's tensors, in the order of a chunk's payload.
RECURRENT_KINDS = ("conv_state", "recurrent_state")

_MAX_INT32 = 2**31 - 1
_MAX_RECURRENT_EXTENT = 2**14
_MAX_RECURRENT_BYTES = 8 << 20  # A larger state would not fit one chunk.


@dataclass(frozen=True)
class KvShape:
    """A layer with keys and values. Its slots are tokens."""

    num_heads: int
    head_dim: int

    def slot_shape(self, kind: str) -> tuple[int, ...]:
        return (self.num_heads,) if kind.endswith("scale") else (self.num_heads, self.head_dim)

    def find_problem(self) -> str | None:
        for name, extent in asdict(self).items():
            if not 1 <= extent <= _MAX_INT32:
                return f"{name} is {extent}"
        return None


@dataclass(frozen=True)
class RecurrentShape:
    """A layer with a recurrent state, which is always float32. Its slots are sequences."""

    num_heads: int
    key_dim: int
    value_dim: int
    num_conv_rows: int
    num_channels: int

    @classmethod
    def of_tensors(cls, conv: tuple[int, ...], matrices: tuple[int, ...]) -> "RecurrentShape":
        """From the shapes of `conv_state` and `recurrent_state`, which begin with the batch."""
        return cls(*matrices[1:], *conv[1:])

    def slot_shape(self, kind: str) -> tuple[int, ...]:
        if kind == "conv_state":
            return (self.num_conv_rows, self.num_channels)
        return (self.num_heads, self.key_dim, self.value_dim)

    def find_problem(self) -> str | None:
        for name, extent in asdict(self).items():
            is_too_large = extent > _MAX_RECURRENT_EXTENT and name != "num_channels"
            if is_too_large or extent < (0 if name == "num_conv_rows" else 1):
                return f"{name} is {extent}"
        size_bytes = 4 * sum(math.prod(self.slot_shape(kind)) for kind in RECURRENT_KINDS)
        if size_bytes <= _MAX_RECURRENT_BYTES:
            return None
        return (
            f"recurrent state has {size_bytes} bytes, and may have at most {_MAX_RECURRENT_BYTES}"
        )


# None stands for a layer that keeps nothing, because it attends to another layer's keys and values.
LayerShape: TypeAlias = KvShape | RecurrentShape | None

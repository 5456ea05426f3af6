"""The arguments of `compile` that say how a batch is cut."""

from collections.abc import MutableMapping
from typing import NamedTuple, cast

from tfweighted._core import arguments, serialization
from tfweighted._microbatch import padding
from tfweighted._microbatch.padding import PaddingMask


class Cutting(NamedTuple):
    """See `ExactSteps.compile`."""

    micro_batches: int = 1
    padding_mask: PaddingMask | None = None

    def updated(self, micro_batches: int | None, padding_mask: PaddingMask | None) -> "Cutting":
        """Takes over the arguments that are given."""
        padding.require_function(padding_mask)
        count = self.micro_batches if micro_batches is None else micro_batches
        count = arguments.positive_integer("micro_batches", count)
        return Cutting(count, padding_mask or self.padding_mask)

    def as_config(self) -> dict[str, object]:
        """A function without a registered name is left out, which costs only speed."""
        name = self.padding_mask and serialization.registered_name_of(self.padding_mask)
        return {"micro_batches": self.micro_batches} | ({"padding_mask": name} if name else {})

    @classmethod
    def popped_from(cls, config: MutableMapping[str, object]) -> "Cutting":
        """The inverse of `as_config`."""
        function = serialization.registered(str(config.pop("padding_mask", "")))
        return cls(cast(int, config.pop("micro_batches", 1)), cast(PaddingMask | None, function))


UNCUT = Cutting()

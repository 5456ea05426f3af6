"""Weighted losses. Each takes the arguments of `WeightedLoss` beside its own."""

from typing import NoReturn

from tfweighted._core.tally import Reduction
from tfweighted.losses.base import Sum, WeightedLoss
from tfweighted.losses.binary import BinaryCrossentropy, BinaryFocalCrossentropy, LogLoss
from tfweighted.losses.categorical import (
    CategoricalCrossentropy,
    CategoricalFocalCrossentropy,
    KLDivergence,
)
from tfweighted.losses.functions import from_function
from tfweighted.losses.geometry import CosineSimilarity, GIoU
from tfweighted.losses.likelihood import GaussianNLL, Poisson, Tweedie
from tfweighted.losses.lookup import class_named, deserialize, get, serialize
from tfweighted.losses.margin import CategoricalHinge, Contrastive, Hinge, SquaredHinge
from tfweighted.losses.overlap import Dice, Tversky
from tfweighted.losses.regression import (
    Huber,
    LogCosh,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Pinball,
)
from tfweighted.losses.sparse import (
    CategoricalGeneralizedCrossEntropy,
    SparseCategoricalCrossentropy,
    SparseCategoricalFocalCrossentropy,
)
from tfweighted.losses.sparse_overlap import SparseDice, SparseTversky
from tfweighted.losses.transcription import CTC

# This is Keras's name for the class to derive from.
Loss = WeightedLoss

__all__ = [
    "CTC",
    "BinaryCrossentropy",
    "BinaryFocalCrossentropy",
    "CategoricalCrossentropy",
    "CategoricalFocalCrossentropy",
    "CategoricalGeneralizedCrossEntropy",
    "CategoricalHinge",
    "Contrastive",
    "CosineSimilarity",
    "Dice",
    "GIoU",
    "GaussianNLL",
    "Hinge",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "LogLoss",
    "Loss",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Pinball",
    "Poisson",
    "Reduction",
    "SparseCategoricalCrossentropy",
    "SparseCategoricalFocalCrossentropy",
    "SparseDice",
    "SparseTversky",
    "SquaredHinge",
    "Sum",
    "Tversky",
    "Tweedie",
    "WeightedLoss",
    "deserialize",
    "from_function",
    "get",
    "serialize",
]


def __getattr__(name: str) -> NoReturn:
    """Tells code that was written for `keras.losses` which class replaces a function."""
    cls = class_named(name)
    if cls is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    raise AttributeError(
        f"`tfweighted.losses` has no function `{name}`, because `compile` would misapply its "
        f"weights. Use the class `{cls.__name__}`, with `reduction='none'` for unreduced losses."
    )

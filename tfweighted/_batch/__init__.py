"""Works out what is absent from a batch, once, for the losses, the metrics and the head.

`read` turns what a user passed into dense `Inputs`. `prepare` is a pure function of those, and
returns a `Batch`. A `LabelKind` tells both how the labels relate to the predictions.
"""

from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._batch.kinds import LabelKind
from tfweighted._batch.pipeline import Inputs, prepare, read

__all__ = ["Batch", "Inputs", "LabelKind", "LabelOptions", "prepare", "read"]

"""The bases of the built-in losses on class labels."""

from tfweighted._batch import LabelKind
from tfweighted._batch.class_kinds import Binary, ClassIds, OneHot
from tfweighted._batch.shapes import as_axes
from tfweighted._core.types import Axes
from tfweighted.losses.base import CLASS_WEIGHT, WeightedLoss


class BinaryLoss(WeightedLoss):
    """Each element is its own two-class problem, with a label from 0 to 1."""

    axis: Axes = -1
    class_weight = CLASS_WEIGHT

    def _describe_labels(self) -> LabelKind:
        return Binary(axis=as_axes(self.axis))


class CategoricalLoss(WeightedLoss):
    """Labels are one-hot or soft rows over the class axis."""

    axis: Axes = -1
    label_kind = "one_hot"

    def _describe_labels(self) -> LabelKind:
        return OneHot(axis=as_axes(self.axis))


class SparseLoss(WeightedLoss):
    """Labels are class ids. The formula gets them as valid int32 ids, without the class axis."""

    axis: Axes = -1
    label_kind = "class_ids"

    def _describe_labels(self) -> LabelKind:
        return ClassIds(axis=as_axes(self.axis))

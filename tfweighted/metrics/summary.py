"""Draws a confusion matrix, and writes a precision-recall curve, for TensorBoard."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont
from tensorboard.plugins.pr_curve import metadata

from tfweighted.metrics.curves import AUC

# The plug-in takes its thresholds to be evenly spaced from 0 to 1.
_THRESHOLDS = 1001
# These lengths are in pixels.
_CELL, _MARGIN, _FONT_SIZE, _WIDEST = 52, 8, 16, 1040
_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 64, 140])


def write_curve(tag: str, metric: AUC, step: int) -> None:
    """Writes the curve of all classes together, for the PR-curves plug-in."""
    counts = metric._confusion_above(tf.linspace(0.0, 1.0, _THRESHOLDS))
    hits = counts.true_positives
    precision = tf.math.divide_no_nan(hits, hits + counts.false_positives)
    recall = tf.math.divide_no_nan(hits, hits + counts.false_negatives)
    about = metadata.create_summary_metadata(tag, "", _THRESHOLDS).SerializeToString()
    tf.summary.write(tag, tf.cast(tf.stack([*counts, precision, recall]), tf.float32), step, about)


def write_matrix(tag: str, matrix: np.ndarray, names: Sequence[str], step: int) -> None:
    """Writes a heat map, in which each cell is as dark as its share of its row."""
    sizes = matrix.sum(-1, keepdims=True)
    shares = np.nan_to_num(matrix / np.where(sizes == 0, 1, sizes)).clip(0, 1)
    colours = _WHITE + shares[..., None] * (_BLUE - _WHITE)
    side = min(len(matrix) * _CELL, _WIDEST)
    sampling = Image.Resampling.NEAREST if len(matrix) <= side else Image.Resampling.BOX
    image = Image.fromarray(colours.astype(np.uint8)).resize((side, side), sampling)
    if side // len(matrix) >= _FONT_SIZE:
        image = _labelled(image, matrix, shares, names)
    about = "Rows are labels, and columns are predictions. Each row is shaded by its own shares."
    tf.summary.image(tag, np.asarray(image)[None], step, description=about)


def _labelled(
    cells: Image.Image, matrix: np.ndarray, shares: np.ndarray, names: Sequence[str]
) -> Image.Image:
    """Adds the names of the classes, and the counts if they fit."""
    font, cell = ImageFont.load_default(_FONT_SIZE), cells.width / len(matrix)
    border = _FONT_SIZE + 3 * _MARGIN + int(max(map(font.getlength, names)))

    def axis(title: str, is_turned: bool) -> Image.Image:
        strip = Image.new("RGB", (border, cells.height), "white")
        x, anchor = (_MARGIN, "lm") if is_turned else (border - _MARGIN, "rm")
        for i, name in enumerate(names):
            ImageDraw.Draw(strip).text((x, (i + 0.5) * cell), name, "black", font, anchor)
        # The title runs along the outer edge, across the names.
        turned = strip.rotate(90 if is_turned else -90, expand=True)
        ImageDraw.Draw(turned).text((cells.width / 2, _MARGIN), title, "dimgray", font, "mt")
        return turned if is_turned else turned.rotate(90, expand=True)

    image = Image.new("RGB", (border + cells.width + _MARGIN,) * 2, "white")
    image.paste(axis("label", is_turned=False), (0, border))
    image.paste(axis("prediction", is_turned=True), (border, 0))
    image.paste(cells, (border, border))
    draw = ImageDraw.Draw(image)
    draw.rectangle((border, border, border + cells.width, border + cells.height), outline="silver")
    if cell < _CELL:
        return image
    for (row, column), count in np.ndenumerate(matrix):
        center = border + (column + 0.5) * cell, border + (row + 0.5) * cell
        ink = "white" if shares[row, column] > 0.5 else "black"
        draw.text(center, _short(count), ink, font, "mm")
    return image


def _short(count: float) -> str:
    """The count in about six characters at most, which fit a cell."""
    return f"{count:.0f}" if 1000 <= count < 1e5 else f"{count:.3g}".replace("e+0", "e")

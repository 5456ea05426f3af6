"""Checks that your own code keeps the library's promise."""

from tfweighted.testing.losses import check_loss
from tfweighted.testing.models import check_model

__all__ = ["check_loss", "check_model"]

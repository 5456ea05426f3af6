"""Evaluates and differentiates an objective in micro-batches, for `fit` and custom loops."""

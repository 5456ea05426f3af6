"""Checks, tensors, weights, and the two values that merge exactly: `Tally` and `Moments`."""

"""Losses on the logits of a linear layer, which are never held all at once."""

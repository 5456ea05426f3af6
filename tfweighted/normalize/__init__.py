"""Running statistics, and normalisation by them."""

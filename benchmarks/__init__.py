"""Times tfweighted beside its peers. Run with `make bench`."""

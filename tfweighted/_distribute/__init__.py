"""Exact results across the replicas of `tf.distribute`."""

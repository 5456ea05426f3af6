"""The metrics' state, update and result, without Keras. Each line's binding adds its own base."""

"""Models, layers, metrics and callbacks, as mixins that `keras` and `tf_keras` bind to a line."""

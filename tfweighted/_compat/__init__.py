"""Every private part of TensorFlow and Keras that the library relies on. A test pins each."""

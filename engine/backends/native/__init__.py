"""The native engine: a backend in C, and the Python that builds it and describes a model to it."""

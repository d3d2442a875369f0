"""Programs built on the model: the command line, training, benchmarks and the demo."""

from pathlib import Path

SHIPPED = Path(__file__).resolve().parents[1]
"""The repository that the package is."""
VERSION = "0.3.0"
"""A test holds this to the version in pyproject.toml. A checkout that is not installed has no other."""

"""The server's replicas still import this name from here."""

from .serve import serving_app

__all__ = ["serving_app"]

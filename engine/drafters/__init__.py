"""Guessing what the backbone will write. `hub/drafters/` loads the drafters, and this package runs them."""

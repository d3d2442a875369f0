"""One file for each architecture: its config's quirks, its layers and its names in GGUF files."""

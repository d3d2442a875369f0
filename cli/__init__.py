"""The `diffusion-lfm` command."""

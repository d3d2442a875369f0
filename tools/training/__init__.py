"""`diffusion-lfm train` makes an adapter for a frozen backbone from the backbone's own answers. Start with `run`."""

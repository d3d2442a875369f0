"""OpenAI's protocol: chat completions, completions and the list of models."""

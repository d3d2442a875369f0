"""OpenAI's protocols: chat completions, completions, Responses and the list of models."""

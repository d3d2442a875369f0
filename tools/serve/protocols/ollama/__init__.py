"""Ollama's protocol: chat, generate, and the routes that describe the model."""

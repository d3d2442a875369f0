"""The syntaxes in which models write tool calls. Each has a file of its own."""

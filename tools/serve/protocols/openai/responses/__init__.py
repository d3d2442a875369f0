"""OpenAI's Responses protocol, without its state: each request brings its whole conversation."""

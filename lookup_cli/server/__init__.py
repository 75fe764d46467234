"""`lookup serve`: OpenAI's HTTP API, on the engine."""

"""Text to tokens, quickly."""

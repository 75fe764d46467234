"""What the server takes. docs/limits.md lists these."""

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
MAX_CHOICES = 16  # `n`, times the number of prompts.
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_LOGPROBS = 20
DEFAULT_QUEUE = 64

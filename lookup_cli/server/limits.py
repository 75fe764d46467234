"""What the server takes. docs/limits.md lists these."""

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
MAX_BODY_VALUES = 1 << 21  # Counted by commas and opening brackets, before the body is parsed.
UNREAD_SECONDS = 300  # For which a client may leave its stream unread.
MAX_MESSAGES = 16384
MAX_CHOICES = 16  # `n`, times the number of prompts.
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_LOGPROBS = 20
MAX_COUNTED_TOKENS = 1 << 18  # Or the context, if that is larger.
DEFAULT_QUEUE = 64

"""What a request may hold. docs/limits.md lists these."""

MAX_MESSAGES = 16384
MAX_CHOICES = 16  # `n`, times the number of prompts.
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_LOGPROBS = 20
MAX_LISTED = 32  # Names in `ignored_fields`.
MAX_STORED_BYTES = 16 << 20  # Of one key's output items.

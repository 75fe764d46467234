"""What the server takes. docs/limits.md lists these."""

HEADER_SECONDS = 10
MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
# Of all large bodies that are being read or made ready. A small one is always taken.
MAX_HELD_BYTES, SMALL_BODY_BYTES = 256 << 20, 1 << 18
MAX_BODY_VALUES = 1 << 21  # Counted by commas and opening brackets, before the body is parsed.
UNREAD_SECONDS = 300  # For which a client may leave its stream unread.
MAX_COUNTED_TOKENS = 1 << 18  # Or the context, if that is larger.
DEFAULT_QUEUE = 64

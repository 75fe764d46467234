"""JSON schemas and tool calls, on llguidance."""

"""An answer's reasoning and tool calls, parsed while it streams."""

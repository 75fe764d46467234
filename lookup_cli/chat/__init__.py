"""Messages and tools, in one form whoever wrote them."""

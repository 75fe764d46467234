"""Chat messages and tools, converted from each service's form to OpenAI's."""

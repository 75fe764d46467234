"""What holds an answer to a grammar, a schema or its tools."""

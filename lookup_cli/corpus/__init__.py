"""Files to text to tokens."""

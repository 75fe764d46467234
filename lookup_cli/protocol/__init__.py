"""Each API's mapping from a body to the engine's requests, and from their events back."""

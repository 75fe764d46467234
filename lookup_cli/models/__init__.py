"""Finding, fetching and converting model files."""

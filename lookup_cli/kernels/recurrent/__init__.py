"""The recurrences of hybrid models."""

"""Running requests on a model, several in each step."""

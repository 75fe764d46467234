"""Draft models and heads."""

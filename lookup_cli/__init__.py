"""Faster answers from local language models. The public Python API is `lookup_cli.api`."""

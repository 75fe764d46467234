"""All that talks to the engine: models, tokenizers, sampling and the live target."""

"""The one rule by which a request or a preset's section may spell a model's name otherwise."""


def loosely(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.lower().removesuffix(":latest").removesuffix(".gguf")

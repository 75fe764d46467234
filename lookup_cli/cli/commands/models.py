import sys

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import setting
from lookup_cli.cli.options.common import OutputOptions, Printing
from lookup_cli.cli.report.terminal import in_units, note, print_json, print_table, says_yes


def models(
    *,
    remove: str | None = setting(
        "--remove", "Delete a model from lookup's cache or the Hub's, after asking.", metavar="NAME"
    ),
    fetch: str | None = setting(
        "--fetch", "Fetch a model as -hf does, and print its path.", metavar="REPO"
    ),
    output: Printing,
) -> None:
    """List the models on this machine: lookup's, the Hub's, llama.cpp's and Ollama's.

    -m and -md take any name from the list.

    \b
    Example:
      lookup models --json
    """
    if fetch is not None:
        if remove is not None:
            raise UsageError("--fetch and --remove: give one at a time")
        from lookup_cli.models.hub import fetch_model

        path = fetch_model(fetch)
        return print_json({"path": str(path)}) if output.as_json else print(path)
    if remove is not None:
        return _remove(remove, output)
    from lookup_cli.llama.header import Header
    from lookup_cli.models.local import local_models

    headers = ((model, Header.read(model.path)) for model in local_models())
    found = [(model, header.quantization if header else None) for model, header in headers]
    if output.as_json:
        rows = [
            {**model._asdict(), "path": str(model.path), "bytes": model.size, "quantization": kind}
            for model, kind in found
        ]
        print_json({"models": rows})
    elif found:
        cells = [(m.name, in_units(m.size), kind or "unreadable", m.place) for m, kind in found]
        print_table([("name", "size", "quantization", "kept by"), *cells], "<>")
    else:
        note("There are no models here yet. `lookup generate -hf USER/MODEL` fetches one.")
    return None


def _remove(name: str, output: OutputOptions) -> None:
    from lookup_cli.models.local import HUB, OURS, model_named, remove

    if (model := model_named(name)) is None:
        raise UsageError(f"--remove {name}: is not a name that `lookup models` lists")
    if model.place not in (OURS, HUB):
        raise InputError(f"--remove {name}: is {model.place}'s, so remove it there")
    note(f"Delete {model.name} ({in_units(model.size)}), at {model.path}? [y/N]")
    if not says_yes(sys.stdin.buffer.readline(100).decode(errors="replace")):
        raise InputError(f"--remove {name}: was not confirmed, so it stays")
    remove(model)
    if output.as_json:
        print_json({"removed": model.name})
    else:
        note(f"Deleted {model.name}.")

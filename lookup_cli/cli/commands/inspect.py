import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import setting
from lookup_cli.cli.options.common import ModelOptions, Printing
from lookup_cli.cli.report.caches import print_inspection
from lookup_cli.cli.report.terminal import note, print_json
from lookup_cli.llama.opening import open_tokenizer

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer


def inspect(
    *,
    path: Annotated[Path, Argument(metavar="CACHE", help="A cache of either format.")],
    top: int = setting("--top", "How many n-grams or next tokens to list.", 10, bounds=(0, 10**6)),
    after: str | None = setting(
        "--after",
        "List the tokens that follow this phrase. Without a model, give token ids.",
        metavar="PHRASE",
    ),
    check: bool = setting("--check", "Read the whole file, and test its integrity.", False),
    output: Printing,
    model: ModelOptions,
) -> None:
    """Show what a cache holds. With a model, n-grams are shown as text.

    An entry is an n-gram with one token that followed it.

    \b
    Example:
      lookup inspect corpus.lkc -hf HuggingFaceTB/SmolLM2-360M-Instruct --after " of the"
    """
    from cache_formats.cache import Cache
    from lookup_cli.jobs.inspect import describe, followers

    cache = Cache(path)
    tokenizer = open_tokenizer(model_path) if (model_path := model.find()) else None
    if tokenizer:
        cache.check_fits(tokenizer.vocabulary)
    if check:
        cache.verify()
    facts = {**describe(cache, tokenizer, top if after is None else 0), "checked": check}
    phrases = [] if after is None else _readings(after, tokenizer)
    found = [followers(cache, phrase, tokenizer, top) for phrase in phrases]
    if found:
        best = max(found, key=lambda key: (key["count"] > 0, len(key["tokens"]), key["count"]))
        shortest, given = (
            min(facts["key_lengths"], default=0),
            min(len(key["tokens"]) for key in found),
        )
        if best["count"] or given >= shortest:
            facts["after"] = best
        else:
            note(
                f"--after {after!r} is {given} token{'s' * (given != 1)}, and this cache's keys "
                f"need {'two' if shortest == 2 else shortest} tokens; give a longer phrase."
            )
            facts["after"] = best if output.as_json else None
    if output.as_json:
        print_json(facts)
    else:
        print_inspection(facts)
        if top and not tokenizer:
            note("These are token ids. With -m or -hf they are shown as text.")


def _readings(phrase: str, tokenizer: "Tokenizer | None") -> list[list[int]]:
    """Return the phrase's tokens as typed, and with the leading space of running text."""
    if tokenizer:
        return [tokenizer.encode(os.fsencode(text)).tolist() for text in (phrase, f" {phrase}")]
    if not re.fullmatch(r"[\s,\[\]]*(\d{1,9}(?!\d)[\s,\[\]]*)+", phrase):
        raise UsageError(
            f"--after {phrase!r}: is text, so it needs a model; give -m FILE or -hf REPO"
        )
    return [[int(word) for word in re.findall(r"\d+", phrase)]]

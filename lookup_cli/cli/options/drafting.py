"""The options that choose a way to draft, or several to compare."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import setting
from lookup_cli.cli.report.terminal import note
from lookup_cli.spec.catalog import LLAMA_NGRAMS, METHODS, NGRAM_METHODS
from lookup_cli.spec.settings import DRAFT_MODEL, DraftSettings, Speculation

if TYPE_CHECKING:
    from lookup_cli.config.dialects import Config


@dataclass(frozen=True, kw_only=True)
class DraftingOptions(DraftSettings):
    spec_type: str | None = setting("--spec-type", f"One of {', '.join(METHODS)}.", metavar="TYPE")
    spec_default: bool = setting("--spec-default", "llama.cpp's name for --spec-type auto.", False)
    configs: tuple[str, ...] = setting(
        "--speculative-config",
        "vLLM, Baseten or Edge-LLM settings, or several to compare.",
        (),
        metavar="JSON|FILE",
    )

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of a Speculation that flags have given."""
        return {name: value for name, value in self.given.items() if name in Speculation.settings()}

    def one(self, default_type: str) -> dict[str, Speculation]:
        from lookup_cli.jobs.configs import combine

        given = self.chosen
        # In llama.cpp a list of types means using all of them together, which is what auto does.
        if names := [name for name in self._types() if name != "none"] or self._types():
            given["spec_type"] = names[0] if len(names) == 1 else "auto"
            if len(names) > 1:
                note(f"--spec-type {','.join(names)}: runs as auto, which draws on all of them.")
        config = self._config(self.configs[-1]) if self.configs else None
        speculation = combine(given, config, default_type)
        if (
            speculation.has_draft_model
            and not speculation.uses_draft_model
            and speculation.spec_type != "none"
        ):
            flag = "-md" if self.draft_model else "-hfd"
            raise UsageError(
                f"{flag} clashes with --spec-type "
                f"{speculation.spec_type}, which uses no draft model"
            )
        return {speculation.spec_type: speculation}

    def several(self) -> dict[str, Speculation]:
        """Return the speculations to compare, by name.

        They are the types that --spec-type lists, or else the default types, and then each config.
        """
        from lookup_cli.jobs.configs import combine

        given = self.chosen
        draft_model = {n: it for n, it in given.items() if self.settings()[n].panel == DRAFT_MODEL}
        defaults = [*NGRAM_METHODS, *["draft-model"] * bool(self.draft_model or self.draft_repo)]
        names = self._types() or defaults
        chosen = {name: Speculation(**{**given, "spec_type": name}) for name in names}
        for number, argument in enumerate(self.configs, 1):
            config = self._config(argument)
            has_own = "draft_model" in config.settings or "draft_repo" in config.settings
            name = argument if config.where == argument else f"config {number}"
            chosen[name] = combine({} if has_own else draft_model, config, "auto")
        return chosen

    def _types(self) -> list[str]:
        names = [name.strip() for name in self.spec_type.split(",")] if self.spec_type else []
        names += ["auto"] * self.spec_default
        return list(dict.fromkeys(Speculation(spec_type=name).spec_type for name in names))

    def __post_init__(self) -> None:
        super().__post_init__()
        if theirs := [name for name in (self.spec_type or "").split(",") if name in LLAMA_NGRAMS]:
            note(f"--spec-type {','.join(theirs)}: runs as auto, our nearest method.")

    def _config(self, argument: str) -> "Config":
        from lookup_cli.jobs.configs import load_config

        config = load_config(argument)
        for warning in config.warnings:
            note(f"{config.where}: {warning}.")
        return config

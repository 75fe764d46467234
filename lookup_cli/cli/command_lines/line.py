"""A command line, and what it becomes for one model once the presets are laid under it."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from typer import BadParameter

from cache_formats.support.errors import FieldError, UsageError
from lookup_cli.cli.command_lines.flags import MODEL_SETTINGS, Flags, Words
from lookup_cli.cli.command_lines.presets import COMMON, Presets, Section
from lookup_cli.cli.options.server import DOOR_SETTINGS

_NAMES_A_MODEL = ("model", "hf_repo", "")
_GUARDS = ("api_keys", "api_key_files", "ssl_cert_file")  # A server must not start without these.


@dataclass(frozen=True)
class CommandLine:
    flags: Flags
    words: tuple[Words, ...]
    parse: Callable[[list[str]], dict[str, Any]]  # To the arguments of the command's function.
    not_for_presets: Mapping[str, int]  # Another command's flags, with their numbers of values.
    notes: tuple[str, ...] = ()
    from_presets: Mapping[str, Section] = field(default_factory=dict)  # By the setting.
    section: Section | None = None  # The one that has named the model, if any.

    @property
    def models(self) -> list[Words]:
        return [it for it in self.words if self.flags.setting(it.flag) in _NAMES_A_MODEL]

    @property
    def needs_a_router(self) -> bool:
        """One model that is never unloaded runs in the server's own process."""
        sleeps = not (self.value_of("sleep_idle_seconds") or "-").startswith("-")
        has_more = any(self.value_of(it) is not None for it in ("models_dir", "models_preset"))
        return sleeps or has_more or len(self.models) != 1

    @property
    def has_preset_caches(self) -> bool:
        """A preset's -lcd and -lcs may reach models with other tokenizers too."""
        return bool(self.from_presets.keys() & {"dynamic", "static"})

    @property
    def spelled(self) -> list[str]:
        """Words without a flag go last, since "--" may be among them."""
        return self.flags.spelled(sorted(self.words, key=lambda it: not it.flag))

    def parsed(self) -> dict[str, Any]:
        with self.blaming_presets():
            return self.parse(self.spelled)

    @contextlib.contextmanager
    def blaming_presets(self) -> Iterator[None]:
        """Name the file and the section that a bad value came from."""
        try:
            yield
        except (BadParameter, FieldError) as error:
            if isinstance(error, FieldError):
                setting, cause = error.field, str(error)
            else:
                setting, cause = getattr(error.param, "name", ""), error.format_message()
            if section := self.from_presets.get(setting):
                raise UsageError(f"{section}: {cause}") from None
            raise

    def value_of(self, setting: str) -> str | None:
        found = [it.values for it in self.words if self.flags.setting(it.flag) == setting]
        return "".join(found[-1]) if found else None

    def without(self, settings: Collection[str]) -> "CommandLine":
        kept = (it for it in self.words if self.flags.setting(it.flag) not in settings)
        return replace(self, words=tuple(kept))

    def for_model(self, *named: Words) -> "CommandLine":
        return replace(self, words=(*self.without(MODEL_SETTINGS).words, *named), section=None)

    def names_a_model(self, section: Section) -> bool:
        entries = section.entries(self.flags, self.not_for_presets)
        return any(self.flags.setting(it.flag) in _NAMES_A_MODEL for it in entries)

    def section_named(self, files: Sequence[Presets]) -> Section | None:
        """Return the section that the line's model stands for, if it is a section's whole name."""
        if not self.models or os.path.isfile(given := self.models[-1].values[-1]):
            return None
        found = (file.sections.get(given.lower()) for file in files)
        return next((it for it in found if it and self.names_a_model(it)), None)

    def sections_for(self, files: Sequence[Presets], *more_names: str) -> list[Section]:
        """Return those that apply to the line's model, the one that wins first."""
        given = [it.values[-1] for it in self.models[-1:]]
        own = [self.section.name] if self.section else []
        names = own or [*more_names, *given, *(Path(it).name for it in given)]

        def applies(section: Section) -> bool:
            if section.name == COMMON or section == self.section or not self.names_a_model(section):
                return True
            named = self.for_model().over([section], only=MODEL_SETTINGS).models[-1].values[-1]
            return not own and [os.path.realpath(named)] == list(map(os.path.realpath, given))

        return [it for file in files for it in file.applying_to(*names) if applies(it)]

    def for_section(self, section: Section) -> "CommandLine":
        return replace(self.for_model().over([section], only=MODEL_SETTINGS), section=section)

    def with_presets(
        self, files: Sequence[Presets], *more_names: str, skipped: Collection[str] = ()
    ) -> "CommandLine":
        """Add the presets for the line's model. -m may give the name of a section."""
        line = self if self.models else self.over(self.sections_for(files), only=MODEL_SETTINGS)
        if not line.section and (own := line.section_named(files)):
            line = line.for_section(own)
        return line.over(line.sections_for(files, *more_names), skipped={*skipped, *MODEL_SETTINGS})

    def with_served_presets(
        self, given: Presets, users: Presets, *more_names: str
    ) -> "CommandLine":
        """As `with_presets`, for a server whose own settings are settled."""
        line = self.with_presets([given, users], *more_names, skipped=DOOR_SETTINGS)
        for section in line.sections_for([given, users], *more_names):
            entries = section.entries(self.flags, self.not_for_presets)
            found = {it.flag: self.flags.setting(it.flag) for it in entries}
            found = {flag: setting for flag, setting in found.items() if setting in DOOR_SETTINGS}
            if not found or section in users.applying_to():
                continue
            said = (
                f"{section}: {', '.join(found)}: no effect here. What holds for the whole server "
                "goes on the command line, or under [*] in the user's presets"
            )
            if any(it in _GUARDS and self.value_of(it) is None for it in found.values()):
                raise UsageError(said)
            line = replace(line, notes=(*line.notes, f"{said}."))
        return line

    def over(
        self,
        sections: Iterable[Section],
        *,
        only: Collection[str] | None = None,
        skipped: Collection[str] = (),
    ) -> "CommandLine":
        """Add what the sections give, and neither the line nor an earlier section has settled."""
        flags, words, notes = self.flags, list(self.words), list(self.notes)
        settled = flags.settled_by(it.flag for it in words) | set(skipped)
        origins = dict(self.from_presets)
        for section in sections:
            entries = [
                entry
                for entry in section.entries(flags, self.not_for_presets)
                if entry.flag not in self.not_for_presets
                and (setting := flags.setting(entry.flag)) not in settled
                and (only is None or setting in only)
            ]
            added = [it for entry in entries for it in entry.words]
            added = [
                it
                for it in added
                if flags.setting(it.flag) not in settled and it.flag not in self.not_for_presets
            ]
            try:
                added, said = flags.checked(added)
            except UsageError as error:
                raise UsageError(f"{section}: {error}") from None
            notes += [f"{section}: {said}"] * bool(said)
            settled |= flags.settled_by([it.flag for it in entries] + [it.flag for it in added])
            words += added
            origins |= {flags.setting(it.flag): section for it in added}
        return replace(self, words=tuple(words), notes=tuple(notes), from_presets=origins)

"""The models that `serve` offers: from -m and -hf, a folder, presets, or the whole machine."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cache_formats.support.errors import InputError, UsageError, blaming
from lookup_cli.cli.command_lines.flags import MODEL_SETTINGS, Words
from lookup_cli.cli.command_lines.line import CommandLine
from lookup_cli.cli.command_lines.presets import Presets, Section
from lookup_cli.cli.options.common import ModelOptions
from lookup_cli.cli.options.server import DOOR_SETTINGS, ManyModels
from lookup_cli.cli.report.terminal import note
from lookup_cli.llama.settings import DEFAULT_REPO
from lookup_cli.models.hub import fetch_model, looks_like_a_repository, model_files
from lookup_cli.models.local import local_models, model_named
from lookup_cli.server.listening import STOP_SECONDS
from lookup_cli.server.router.catalog import Catalog, Offer

MAX_MODELS = 4096


class _Wanted(NamedTuple):
    name: str
    words: Sequence[Words]
    is_typed: bool = False  # It is fetched at the start if need be, and must be there.
    loads_at_start: bool = False
    section: Section | None = None  # In place of `words`.


def catalog_for(line: CommandLine, many: ManyModels) -> Catalog:
    users = Presets.of_the_user()
    given = Presets.read(many.models_preset) if many.models_preset else Presets({})
    maker, typed = _Maker(line, given, users), _typed(line)
    if many.models_dir or many.models_preset or len(typed) > 1:
        if line.value_of("alias") is not None:
            raise UsageError("--alias: would name several models; give it in a preset's section")
        wanted = [*typed, *(_in_folder(many.models_dir) if many.models_dir else ())]
        wanted = maker.with_sections(given, wanted)
        if not wanted:
            raise InputError(f"{many.models_dir or many.models_preset}: holds no model")
        return Catalog(maker.offers(wanted))
    default = (typed or [maker.default()])[0]._replace(loads_at_start=True)
    (offer,) = maker.offers([default])
    if typed:
        return Catalog([offer], offer)
    wanted = [_Wanted(it.name, [Words("-m", [str(it.path)])]) for it in local_models()]
    twin = next((it for it in wanted if it.words[0].values == [str(offer.path)]), None)
    if twin and not line.for_model(*default.words).section_named([users]):
        wanted.remove(twin)  # The default model goes by the name that `lookup models` has for it.
        (offer,) = maker.offers([default := default._replace(name=twin.name)])
    wanted = [it for it in maker.with_sections(users, [default, *wanted]) if it is not default]
    others = _Maker(line.without({"alias"}), given, users, maker.notes).offers(wanted)
    return Catalog([offer, *(it for it in others if it.name != offer.name)], offer)


def _typed(line: CommandLine) -> list[_Wanted]:
    models, wanted = line.models, []
    files = [it for it in line.words if line.flags.setting(it.flag) == "hf_file"]
    if files and len(models) != 1:
        raise UsageError("-hff: needs one -hf; for several models, give it in a preset's section")
    for words in models:
        text = words.values[-1]
        is_file = text.endswith(".gguf") or os.path.lexists(text)
        name = Path(text).name.removesuffix(".gguf") if is_file else text
        wanted.append(_Wanted(name, [words, *files], is_typed=True))
    return wanted


def _in_folder(folder: Path) -> Iterator[_Wanted]:
    """As in llama-server, a model that is alone in a subfolder goes by that folder's name."""
    with blaming(folder, "list the models"):
        names = sorted(os.listdir(folder))
    found = [(name.removesuffix(".gguf"), folder / name) for name in model_files(names)]
    for name in names:
        with contextlib.suppress(OSError):
            inner = model_files(os.listdir(folder / name))
            found += [
                (name if len(inner) == 1 else it.removesuffix(".gguf"), folder / name / it)
                for it in inner
            ]
    for name, path in found:
        if path.is_file() and not name.startswith("."):
            yield _Wanted(name, [Words("-m", [str(path.absolute())])])


class _Maker:
    def __init__(
        self, line: CommandLine, given: Presets, users: Presets, notes: set[str] | None = None
    ) -> None:
        self._line, self._given, self._users = line, given, users
        self.notes = set[str]() if notes is None else notes  # Each is printed once.

    def default(self) -> _Wanted:
        line = self._line.over(self._users.applying_to(), only=MODEL_SETTINGS)
        if line.models:
            return _typed(line)[0]
        note(f"No -m or -hf was given, so the default model is {DEFAULT_REPO}.")
        return _Wanted(DEFAULT_REPO, [Words("-hf", [DEFAULT_REPO])], is_typed=True)

    def with_sections(self, file: Presets, known: Sequence[_Wanted]) -> list[_Wanted]:
        """Add the file's models. One of those replaces a found one of its name."""
        lines = ((self._line.for_model(*it.words), it.name) for it in known)
        used = {it.name for line, name in lines for it in line.sections_for([file], name)}
        typed = {it.name.lower() for it in known if it.is_typed}
        added = {}
        for section in file.models:
            if self._line.names_a_model(section):
                added[section.name.lower()] = _Wanted(section.name, (), section=section)
            elif (name := section.name) in used:
                continue
            elif (is_local := model_named(name)) or looks_like_a_repository(name):
                added[name.lower()] = _Wanted(name, [Words("-m" if is_local else "-hf", [name])])
            elif file is self._given:
                self._note(f"{section}: names no model, so it is left out; give it model = FILE.")
        kept = [it if it.name.lower() in typed else added.pop(it.name.lower(), it) for it in known]
        return [*kept, *added.values()]

    def offers(self, wanted: Sequence[_Wanted]) -> list[Offer]:
        if len(wanted) > MAX_MODELS:
            raise UsageError(f"{len(wanted):,} models are past the limit of {MAX_MODELS:,}")
        offers: dict[str, Offer] = {}
        for offer in map(self._offer, wanted):
            if (first := offers.setdefault(offer.name, offer)).path != offer.path:
                raise UsageError(
                    f"{first.path} and {offer.path} would both be named {offer.name}; "
                    "rename one, or name it in a preset's section"
                )
        return list(offers.values())

    def _offer(self, wanted: _Wanted) -> Offer:
        line = self._line.for_model(*wanted.words)
        line = line.for_section(wanted.section) if wanted.section else line
        line = line.with_served_presets(self._given, self._users, wanted.name)
        sections = line.sections_for([self._given, self._users], wanted.name)
        for said in line.notes:
            self._note(said)
        starts = next((it for it in sections if "load-on-startup" in it.values), None)
        loads = wanted.loads_at_start or bool(starts and starts.is_on("load-on-startup"))
        arguments = line.parsed()
        path = _path_for(arguments, is_needed=wanted.is_typed or loads)
        names = arguments["served"].names
        is_renamed = wanted.is_typed and self._line.value_of("alias") is not None
        flags = line.without({*DOOR_SETTINGS, "alias", "hf_token", "offline"}).spelled
        return Offer(
            names[0] if is_renamed and names else wanted.name,
            path,
            ("--offline", *flags),  # No request downloads a model.
            (*names, wanted.name),
            loads,
            _stop_seconds(sections),
        )

    def _note(self, said: str) -> None:
        if said not in self.notes:
            self.notes.add(said)
            note(said)


def _path_for(arguments: dict[str, Any], *, is_needed: bool) -> Path | None:
    """Fetch a model that is needed now, and its draft model. Any other may well be missing."""
    model: ModelOptions = arguments["model"].with_named(arguments["named"])
    if not is_needed:
        with contextlib.suppress(InputError):
            return replace(model, offline=True).find()
        return None
    if repo := arguments["drafting"].draft_repo:
        fetch_model(repo, offline=model.offline)
    path = model.find_or_default()
    with blaming(path, "read the model"):
        path.open("rb").close()
    return path


def _stop_seconds(sections: Sequence[Section]) -> float:
    if not (section := next((it for it in sections if "stop-timeout" in it.values), None)):
        return STOP_SECONDS
    if not (text := section.values["stop-timeout"]).isdecimal() or len(text) > 9:
        raise UsageError(f"{section}: stop-timeout: {text!r:.60} is not a number of seconds")
    return int(text)

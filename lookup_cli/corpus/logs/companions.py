"""The files that lie beside exports and transcripts, and hold no conversation of their own."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A folder's name with that of a file which tells whose folder it is, and its companions' paths.
_LAYOUTS = {
    # An export has the same chats as a page, and the account's details.
    r".*/conversations(-\d+)?\.json": r"chat\.html|(users?|user_settings|projects|memories"
    r"|message_feedback|model_comparisons|shared_conversations|export_manifest)\.json",
    # Copilot CLI has a folder for each session, and Gemini CLI one for each project.
    rf"{_UUID}/events\.jsonl": r".*",
    r".*/\.project_root": r".*",
    # Other agents name a transcript by its id, and keep long results in a folder of that name.
    rf".*/{_UUID}\.jsonl": rf"sessions-index\.json|memory/.*|{_UUID}[./].*",
}


def companions_among(paths: Sequence[Path]) -> set[Path]:
    patterns: dict[Path, set[str]] = defaultdict(set)
    for sign, companions in _LAYOUTS.items():
        is_sign = re.compile(sign).fullmatch
        for path in paths:
            if is_sign(f"{path.parent.name}/{path.name}"):
                patterns[path.parent].add(companions)
    return {
        path
        for path in (paths if patterns else ())
        for folder in path.parents
        for pattern in patterns.get(folder, ())
        if re.fullmatch(pattern, path.relative_to(folder).as_posix())
    }

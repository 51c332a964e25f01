"""Sets of prompt templates: ours, the official ones, or a user's."""

from __future__ import annotations

import re
import string
import urllib.request
from collections.abc import Collection, Iterable
from pathlib import Path

from ...storage.files import cache_folder, read_text, write_text
from ...storage.json_files import read_json
from .tasks import Task

OWN = "inf_llm"
_BRACES = "a literal brace is written twice"
_HOST = "https://raw.githubusercontent.com"
_LONGBENCH = "THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e"
_OFFICIAL = {
    "longbench": f"{_LONGBENCH}/LongBench/config/dataset2prompt.json",
    "longbench_v2": f"{_LONGBENCH}/prompts/0shot.txt",
    # InfiniteBench's own templates are Python source, so these are the ones that the InfLLM paper ran.
    "infinitebench": "thunlp/InfLLM/12b70798f56e56ebb23c53c7018091a3f540a028/benchmark/config/dataset2prompt.json",
}
_V2_SLOTS = {"$DOC$": "{context}", "$Q$": "{input}"} | {f"$C_{letter}$": f"{{OPTION_{letter}}}" for letter in "ABCD"}


def find_template(task: Task, prompts: str | None) -> tuple[str, str]:
    """The template, and the name of its set. `prompts` is None, "official" or a JSON file."""
    if task.suite == "ruler":  # Its records hold their whole prompts.
        return "{context}{input}", "official"
    if prompts is None or task.suite not in _OFFICIAL:
        return read_json(Path(__file__).with_name("templates.json")).get(task.name, "{context}"), OWN
    path = _download(_OFFICIAL[task.suite]) if prompts == "official" else Path(prompts)
    template = read_text(path) if path.suffix == ".txt" else read_json(path).get(task.name)
    if not isinstance(template, str):
        raise ValueError(f"{path} has no template for {task.name}")
    if "$DOC$" in template:
        template = template.replace("{", "{{").replace("}", "}}")
        for official, ours in _V2_SLOTS.items():
            template = template.replace(official, ours)
    return template, "official" if prompts == "official" else f"file:{path.name}"


def slots_in(template: str, task: str) -> list[str]:
    try:
        parts = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise ValueError(f"the template for {task} is malformed ({error}); {_BRACES}") from error
    for _, name, spec, conversion in parts:
        if spec or conversion or not re.fullmatch(r"[^\W\d][\w -]*", str(name)):
            raise ValueError(f"the template for {task} has a slot {{{name}}} that is no plain name; {_BRACES}")
    names = [str(name) for _, name, _, _ in parts]
    if names.count("context") != 1:
        raise ValueError(f"the template for {task} must have one {{context}} slot")
    return names


def require_slots(used: Iterable[str], known: Collection[str], task: str) -> None:
    for name in used:
        if name not in known:
            raise ValueError(
                f"the template for {task} has a slot {{{name}}} that the record cannot fill; "
                f"the slots are {', '.join(known)}, and {_BRACES}"
            )


def _download(name: str) -> Path:
    path = cache_folder() / "prompts" / name
    url = f"{_HOST}/{name}"
    if not path.exists():
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                text = response.read().decode()
        except OSError as error:
            raise OSError(f"cannot download {url} ({error}); fetch it another way and pass --prompts FILE") from error
        write_text(path, text)
    return path

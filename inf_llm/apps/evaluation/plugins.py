"""A user's Python files, which register lookups, searches and metrics."""

from __future__ import annotations

import hashlib
import runpy
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...run_config import RunConfig
from ...settings.config import USER_LOOKUPS, USER_SEARCHES
from ...storage.files import StrPath, read_bytes
from .tasks import USER_METRICS

_REGISTRIES: dict[str, Mapping[str, object]] = {"lookup": USER_LOOKUPS, "search": USER_SEARCHES, "metric": USER_METRICS}
_PACKAGE = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Plugin:
    """`code` is that of its file and of the modules beside it. It has `registered` some (kind, name)."""

    code: bytes
    registered: frozenset[tuple[str, str]]

    @classmethod
    def run(cls, path: StrPath) -> Plugin:
        file = Path(path).resolve()
        code = read_bytes(file)
        before = _registrations()
        runpy.run_path(str(file))
        registered = frozenset(key for key, value in _registrations().items() if before.get(key) is not value)
        return cls(b"".join([code, *map(read_bytes, _modules_in(file.parent))]), registered)

    def bears_on(self, run: RunConfig) -> bool:
        """One that registers nothing acts in some other way, and may bear on any run."""
        used = {(kind, run.settings.get(kind)) for kind in ("lookup", "search")}
        return not self.registered or not self.registered.isdisjoint(used)


def run_plugins(paths: Iterable[StrPath]) -> list[Plugin]:
    return [Plugin.run(path) for path in paths]


def with_plugins(run: RunConfig, plugins: Sequence[Plugin]) -> RunConfig:
    """So that a run is refused once its plugin is edited, and its baselines are not."""
    code = b"".join(plugin.code for plugin in plugins if plugin.bears_on(run))
    return replace(run, plugin_digest=hashlib.sha256(code).hexdigest()[:12] if code else None)


def _registrations() -> dict[tuple[str, str], object]:
    return {(kind, name): value for kind, registry in _REGISTRIES.items() for name, value in registry.items()}


def _modules_in(folder: Path) -> list[Path]:
    """The user's own that have been imported. An environment, or this package, may lie there too."""
    names = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in sys.modules.copy().items()
        if name != "__main__"
    )
    files = {Path(name) for name in names if isinstance(name, str) and "site-packages" not in name}
    own = (file for file in files if file.is_relative_to(folder) and file.is_file())
    return sorted(file for file in own if not (file.is_relative_to(_PACKAGE) or file.is_relative_to(sys.base_prefix)))

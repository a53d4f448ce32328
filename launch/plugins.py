"""Finds the backends that other packages add. Listing them imports none."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from kerndex.formats.errors import ArgumentMismatch, Conflict, Unavailable, suggest
from kerndex.formats.keys import DEFAULT_FORMATS, is_backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from kerndex.launch.outside import Backend

GROUP = "kerndex.backends"
BUILT_IN = ("cpu", "cuda")

Factory = Callable[[int], "Backend"]
"""Takes the device's number."""

_registered: dict[str, Factory] = {}


class _Offer(NamedTuple):
    entry: "EntryPoint"
    package: str


def register_backend(name: str, factory: Factory) -> None:
    """Add a backend to this process. A server's workers know only those that are installed with an entry point."""
    if not is_backend(name):
        raise ArgumentMismatch(f"a backend needs a name in lower case, such as 'wasm'; got {name!r:.60}")
    if not callable(factory):
        raise ArgumentMismatch(f"a backend's factory, such as its class, is called with a number; got {factory!r:.60}")
    if name in BUILT_IN or _spell(_registered.setdefault(name, factory)) != _spell(factory):
        raise Conflict(f"there is another backend called {name}")


def outside_names() -> list[str]:
    return sorted({*_registered, *_offers()})


def check_known(kind: str) -> None:
    if kind in BUILT_IN or kind in _registered or kind in _offers():
        return
    remedy = f"install a package that has the entry point {kind} in the group {GROUP}"
    if kind in DEFAULT_FORMATS:
        raise Unavailable(f"{kind} kernels are stored and served, but launching them needs a backend: {remedy}")
    raise Unavailable(
        f"there is no backend {kind!r} (to add one, {remedy}); {suggest(kind, [*BUILT_IN, *outside_names()])}"
    )


def load_factory(kind: str) -> Factory:
    """Of a backend that is not built in."""
    check_known(kind)
    if kind in _registered:
        return _registered[kind]
    (entry, package), *others = _offers()[kind].values()
    if others:
        raise Unavailable(f"{package} and {others[0].package} both have a backend called {kind}: uninstall one")
    try:
        factory: Factory = entry.load()
    except (Exception, SystemExit) as error:
        lacking = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0]
        if lacking and lacking != entry.module.partition(".")[0]:
            raise Unavailable(f"the {kind} backend of {package} needs {lacking}: install that ({error})") from error
        raise Unavailable(f"the {kind} backend of {package} is broken: {error!r:.500}") from error
    return factory


def packages(kind: str) -> list[str]:
    """The top-level one of an installed backend."""
    offers = {} if kind in BUILT_IN else _offers().get(kind, {})
    return [offer.entry.module.partition(".")[0] for offer in offers.values()]


def _offers() -> dict[str, dict[str, _Offer]]:
    return _scan(monotonic() // 2)


@lru_cache(maxsize=1)
def _scan(when: float) -> dict[str, dict[str, _Offer]]:
    """By name, and then by what they point at. It is redone now and then, to see new packages."""
    from importlib.metadata import distributions

    found: dict[str, dict[str, _Offer]] = {}
    for package in distributions():
        with suppress(Exception):  # One package's damaged metadata must not hide the others.
            for entry in package.entry_points.select(group=GROUP):
                if is_backend(entry.name) and entry.name not in BUILT_IN:
                    found.setdefault(entry.name, {}).setdefault(entry.value, _Offer(entry, package.name))
    return found


def _spell(factory: Factory) -> object:
    """By name where it has one, since a module that is run again makes its classes anew."""
    name = getattr(factory, "__qualname__", "<unnamed>")
    return factory if "<" in name else (factory.__module__, name)

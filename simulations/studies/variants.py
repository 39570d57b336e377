"""What `--method` names: a method or a file, with switches after plus signs, or a group of those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedslide.common.methods.buro import BuRo
from fedslide.common.methods.fedslide import FedSlide
from fedslide.common.methods.protocol import Method
from fedslide.common.methods.supplies import TEXT_PROTOTYPES
from fedslide.common.privacy.accountant import DEFAULT_EPSILON
from fedslide.common.runtime.errors import InputError, look_up
from fedslide.common.runtime.plugins import load_plugin
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.slide_buffer import WholeSlides
from fedslide.simulations.baselines.table import ALL_METHODS

POOLED, SMALL_BUFFER, PRIVATE, OPEN = "pooled", "small-buffer", "private", "open"
# A file that still set one would run, and silently lack what it asks for.
FORMER_FLAGS = (
    "keeps_regions",
    "uses_statistics",
    "uses_text",
    "has_closed_form",
    "trains_network",
    "keeps_first",
    "starts_over",
    "rehearses_everywhere",
)


class Switch(NamedTuple):
    fits: Callable[[Method], bool]
    settings: Mapping[str, object] = {}
    parts: Mapping[str, object] = {}
    """Of the method, to put in place of its own."""


def _has_ovla(method: Method) -> bool:
    return TEXT_PROTOTYPES in method.supplies and isinstance(method.buffer, BuRo)


def _is_ours(method: Method) -> bool:
    return isinstance(method, FedSlide)


SWITCHES = {
    POOLED: Switch(lambda _: True),
    PRIVATE: Switch(lambda _: True),
    OPEN: Switch(lambda _: True),
    SMALL_BUFFER: Switch(
        lambda method: isinstance(method.buffer, BuRo | WholeSlides),
        {"buffer_regions": 1100, "buffer_slides": 10},
    ),
    "no-ovla": Switch(_has_ovla, {"prototype_weight": 0, "self_similarity_weight": 0}),
    "no-ppgd": Switch(_has_ovla, {"ppgd_weight": 0}),
    "no-stand-ins": Switch(_is_ours, {"stand_in_weight": 0}),
    "no-constraint": Switch(_is_ours, {"contrastive_weight": 0}),
    "no-references": Switch(_is_ours, {"stand_in_references": False}),
    "no-replay": Switch(lambda method: isinstance(method.buffer, BuRo), {"buffer_regions": 0}),
    "no-hit": Switch(_is_ours, parts={"heads": FedSlide.heads[1:], "supplies": ()}),
    "no-closed-form": Switch(_is_ours, parts={"heads": FedSlide.heads[:1]}),
}
REHEARSAL = ("gdumb", "er-ace", "agem", "derpp", "conslide", "adafgrad")
PAPER = (
    *("joint", "finetune", "ewc", "zeroslide"),
    *(f"{name}+{SMALL_BUFFER}" for name in REHEARSAL),
    *REHEARSAL,
    *("adafgrad+no-ppgd", "adafgrad+no-ovla", "adafgrad+no-ovla+no-ppgd"),
)
ABLATIONS = ("fedslide", *(f"fedslide+{switch}" for switch in SWITCHES if switch.startswith("no-")))
JOINING = {
    "alone": "local",
    PRIVATE: f"fedslide+{PRIVATE}",
    OPEN: f"fedslide+{OPEN}",
    POOLED: f"fedslide+{POOLED}+{OPEN}",
}
"""What a hospital could do, each under its own name."""
GROUPS = {
    "joining": tuple(JOINING),
    "paper": PAPER,
    "ablations": ABLATIONS,
    "all": (*ABLATIONS, *PAPER, "fedprox", "local"),
}


@dataclass(frozen=True)
class Variant:
    base: str
    switches: tuple[str, ...] = ()
    """Each is in `SWITCHES`, or is `setting=value`."""
    file: Path | None = None
    from_group: bool = False
    called: str = ""

    @property
    def name(self) -> str:
        return self.called or "+".join((self.base, *self.switches))

    def epsilon(self, given: float | None) -> float | None:
        """Nothing leaves a site that stays alone."""
        if OPEN in self.switches or self.stays_alone:
            return None
        return given or (DEFAULT_EPSILON if PRIVATE in self.switches else None)

    @property
    def sees_everything(self) -> bool:
        """The upper bound: all sites' slides of all tasks arrive at one site at once."""
        return self.base == "joint"

    @property
    def stays_alone(self) -> bool:
        """Each site learns by itself, and answers for its own test slides."""
        return self.base == "local"

    @property
    def source(self) -> bytes:
        return self.file.read_bytes() if self.file else b""

    def method(self) -> Method:
        method = copy(_method_in(self.file) if self.file else ALL_METHODS[self.base])
        for switch in self.switches:
            vars(method).update(SWITCHES[switch].parts if switch in SWITCHES else {})
        return method

    def switched(self, settings: Settings) -> Settings:
        for switch in self.switches:
            key, _, value = switch.partition("=")
            changes = SWITCHES[switch].settings if switch in SWITCHES else {key: value}
            settings = settings.changed(changes, f"--method {self.name}")
        return settings


def read_variants(entries: Sequence[str]) -> list[Variant]:
    if not entries:
        raise InputError("Name at least one method.")
    by_name: dict[str, Variant] = {}
    for variant in (variant for entry in entries for variant in _read(entry)):
        if by_name.setdefault(variant.name, variant).file != variant.file:
            raise InputError(f"Two files hold a method called {variant.base!r}. Rename one.")
        if not variant.from_group:
            by_name[variant.name] = variant
    return list(by_name.values())


def _read(entry: str, from_group: bool = False) -> Iterator[Variant]:
    path, is_file, rest = entry.rpartition(".py")
    base, *switches = rest.split("+")
    if base in GROUPS and not is_file:
        for member in GROUPS[base]:
            yield from _read("+".join((member, *switches)), from_group=True)
        return
    if base in JOINING and not is_file:
        yield from (replace(each, called=entry) for each in _read("+".join((JOINING[base], *switches)), from_group))
        return
    file = Path(path + is_file).absolute() if is_file and not base else None
    if file is None:
        look_up({**ALL_METHODS, **GROUPS}, path + is_file + base, "method")
    elif not file.is_file():
        raise InputError(f"There is no file {file}. Check the path of your method.")
    elif file.stem in ALL_METHODS or "+" in file.stem:
        raise InputError(f"{file} has a built-in method's name, or a plus sign. Rename the file.")
    plain = Variant(file.stem if file else base, (), file)
    if {PRIVATE, OPEN} <= set(switches):
        raise InputError(f"{entry} is both private and open. Remove one switch.")
    for switch in switches:
        if "=" not in switch and not look_up(SWITCHES, switch, "switch").fits(plain.method()):
            raise InputError(f"{plain.base} has nothing for +{switch} to change. Remove that switch.")
    yield Variant(plain.base, tuple(dict.fromkeys(switches)), file, from_group)


def _method_in(file: Path) -> Method:
    defined = load_plugin(file).values()
    own = [v for v in defined if isinstance(v, type) and issubclass(v, Method) and v.__module__ == file.stem]
    if len(own) != 1:
        raise InputError(f"{file} defines {len(own)} subclasses of Method. It must define exactly one.")
    if unknown := [name for name in FORMER_FLAGS if hasattr(own[0], name)]:
        raise InputError(f"{file} sets {unknown[0]}, which nothing reads. CHANGELOG.md says what to write instead.")
    return own[0]()

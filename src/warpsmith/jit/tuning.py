"""Kernel configs that were measured to beat their heuristic. The user's table overrides the one in `tuning.json`.

A table only proposes. Each op says which configs its kernel can run in, and an entry that is not among them is ignored.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from warpsmith.errors import FileError
from warpsmith.jit import tables
from warpsmith.jit.gpu import Gpu
from warpsmith.jit.tables import Entries, Entry, Table

Config = TypeVar("Config")  # a NamedTuple or a frozen dataclass, of ints and bools
Knobs = Mapping[str, Collection[int]]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Choice(Generic[Config]):
    """The config that an op is about to use, and the others that it would accept."""

    kernel: str
    key: str
    config: Config
    knobs: Knobs
    fits: Callable[[Config], bool]
    implied: Entry = dataclasses.field(default_factory=dict)  # values for the fields that an entry omits

    def given(self, entry: Entry) -> "Choice[Config] | None":
        """This choice with the entry's values, or None if the kernel cannot run with them."""
        entry = entry and {**self.implied, **entry}
        for name, value in entry.items():
            present = getattr(self.config, name, None)
            alike = isinstance(present, int) and type(value) is type(present)
            if not alike or value not in (present, *self.knobs.get(name, ())):
                return None
        old: Any = self.config
        new = old._replace(**entry) if isinstance(old, tuple) else dataclasses.replace(old, **entry)  # type: ignore[attr-defined]
        return dataclasses.replace(self, config=new) if new == old or self.fits(new) else None

    @property
    def entry(self) -> Entry:
        return {name: getattr(self.config, name) for name in self.knobs}


class _Trial(NamedTuple):
    entries: Entries
    choices: list[Choice[Any]]


_trials: WeakKeyDictionary[Gpu, _Trial] = WeakKeyDictionary()


def tuned(
    gpu: Gpu,
    kernel: str,
    key: str,
    rule: Config,
    knobs: Knobs,
    fits: Callable[[Config], bool],
    not_inherited: Collection[str] = (),
) -> Config:
    """A kernel's config for a `key`, which names a format, a shape and a token bucket: a table's, or else the `rule`.

    `knobs` has the values that a table may give each field, and that `warpsmith optimize --tune` tries. The kernel
    must compile, launch and be right in every combination of them that `fits`. An entry that omits a field in
    `not_inherited` gets the rule's value for it, and not the shipped table's.
    """
    choice = Choice(kernel, key, rule, knobs, fits, {name: getattr(rule, name) for name in not_inherited})
    trial = _trials.get(gpu)
    for entries in (_shipped().get(chip(gpu), {}), trial.entries if trial else _users().get(chip(gpu), {})):
        if changed := choice.given(entries.get((kernel, key), {})):
            choice = changed
        else:
            _warn(f"The tuned tiles of {kernel} for {key} do not fit it, and are ignored. {_REMEDY}")
    if trial:
        trial.choices.append(choice)
    return choice.config


def on_trial(gpu: Gpu, entries: Entries) -> list[Choice[Any]]:
    """Give a `gpu` that no op has used yet these entries in place of the user's. The list gets each choice made."""
    _trials[gpu] = _Trial(entries, [])
    return _trials[gpu].choices


def chip(gpu: Gpu) -> str:
    """The GPU's name in a table. Cards that differ only in their memory, as the H100 and H200 do, share one."""
    switch = ", restricted" * gpu.restricted + ", portable" * (gpu.restricted and not gpu.has_tensor_cores)
    return f"{gpu.arch}, {gpu.num_sms} SMs{switch}"


_REMEDY = "`warpsmith optimize --tune` finds new ones."


@functools.cache
def _shipped() -> Table:
    return tables.read(tables.SHIPPED)


@functools.cache
def _users() -> Table:
    """The user's table is read once, so that a process gives the same bits from start to end."""
    try:
        return tables.read(tables.users_path())
    except FileError as error:
        _warn(f"{error}. Until then, the kernels run in the tiles that Warpsmith ships.")
        return {}


@functools.cache
def _warn(message: str) -> None:
    _log.warning("%s", message)

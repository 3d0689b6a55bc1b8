"""argparse, click, tyro and Hydra: which settings does a script take? This runs in a sweep's probe only."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, Literal, NamedTuple, NoReturn

from hvdrl.base.frames import package_of
from hvdrl.base.patches import Patches


class Flag(NamedTuple):
    """One setting of a script."""

    word: str
    names: Sequence[str]
    """Its other flags, and the variable that it sets."""
    form: Literal["one", "words", "several", "switch", "override", "positional"]
    choices: Sequence[str] = ()
    switches: Sequence[str] = ()
    """The flags for false and for true. One that the default makes needless is empty."""
    place: int | None = None
    """Before which of the script's arguments it goes, if not after them all."""


class Parser(NamedTuple):
    """The kind is "unknown" if the script reads its arguments in another way, and "none" if it never does."""

    kind: Literal["known", "hydra", "unknown", "none"]
    flags: list[Flag]


class Probe:
    """Calls `done` as soon as the script parses its arguments, or builds an optimizer without having done so."""

    def __init__(self, overrides: Mapping[str, str], done: Callable[[Parser], NoReturn]) -> None:
        """`overrides` has a value for each name, for the groups of settings that Hydra insists on."""
        self._overrides, self._done = overrides, done
        self._given = sys.argv[1:]
        self._flags: list[Flag] = []
        self._arguments = sys.argv = _Arguments(sys.argv)
        patches = Patches()
        patches.wrap(argparse.ArgumentParser, "parse_args", self._parse)
        patches.wrap(argparse.ArgumentParser, "parse_known_args", self._parse_some)
        for module, owner, name, wrapper in [
            ("click.core", "Command", "make_context", self._click),
            ("tyro._cli", "", "_cli_impl", self._tyro),
            ("hydra._internal.hydra", "Hydra", "compose_config", self._hydra),
            ("torch.optim.optimizer", "Optimizer", "__init__", lambda *a, **k: self.finish()),
        ]:

            def wrap(found: ModuleType, owner: str = owner, name: str = name, wrapper: Any = wrapper) -> None:
                patches.wrap(getattr(found, owner) if owner else found, name, wrapper)

            patches.when_imported(module, wrap)

    def finish(self, sure: bool = True) -> NoReturn:
        """For a script that has shown no complete parser."""
        self._done(Parser("unknown" if self._arguments.read or not sure else "none", self._flags))

    def _is_the_scripts(self, args: Sequence[str] | None) -> bool:
        return args is None or list(args) == self._given

    def _parse(
        self, original: Callable[..., Any], parser: Any, args: Any = None, namespace: Any = None
    ) -> Any:
        if self._is_the_scripts(args) and "--hydra-help" not in parser._option_string_actions:
            self._done(Parser("known", [*self._of_argparse(parser, 0), *self._flags]))
        return original(parser, args, namespace)

    def _parse_some(
        self, original: Callable[..., Any], parser: Any, args: Any = None, *a: Any, **k: Any
    ) -> Any:
        if self._is_the_scripts(args):
            self._flags += self._of_argparse(parser, 0)
        return original(parser, args, *a, **k)

    def _tyro(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs["return_parser"] or not self._is_the_scripts(kwargs["args"]):
            return original(*args, **kwargs)
        self._done(
            Parser("known", list(self._of_argparse(original(*args, **kwargs | {"return_parser": True}), 0)))
        )

    def _of_argparse(self, parser: Any, start: int) -> Iterator[Flag]:
        """A subcommand's flags come first. Those of the command above it go before its name."""
        commands = [action.choices for action in parser._actions if action.nargs == argparse.PARSER]
        place = self._subcommand(commands[0], start) if commands else None
        if place is not None:
            yield from self._of_argparse(commands[0][self._given[place]], place + 1)
        for action in parser._actions:
            words = sorted(action.option_strings, key=lambda word: not word.startswith("--"))
            if action.nargs == 0 and action.dest != "help":
                yield from _argparse_switch(parser, action, words, place)
            elif words and action.nargs != 0:
                single = action.nargs in (None, 1, argparse.OPTIONAL)
                plain = single and action.type in (None, str)
                choices = [choice for choice in action.choices or () if plain and isinstance(choice, str)]
                yield Flag(
                    words[0], [*words, action.dest], "one" if single else "several", choices, place=place
                )
            elif action.nargs in (None, 1, argparse.OPTIONAL):
                yield Flag(action.dest, [], "positional", place=place)

    def _click(self, original: Callable[..., Any], command: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
        self._done(Parser("known", list(self._of_click(command, 0))))

    def _of_click(self, command: Any, start: int) -> Iterator[Flag]:
        place = self._subcommand(getattr(command, "commands", {}), start)
        if place is not None:
            yield from self._of_click(command.commands[self._given[place]], place + 1)
        for param in command.params:
            word, names = max(param.opts, key=len), [*param.opts, param.name]
            if param.param_type_name == "argument":
                yield Flag(word, names, "positional", place=place)
            elif param.is_flag:
                yield Flag(word, names, "switch", (), [next(iter(param.secondary_opts), ""), word], place)
            else:
                yield Flag(word, names, "one" if param.nargs == 1 else "several", place=place)

    def _subcommand(self, names: Any, start: int) -> int | None:
        return next((place for place in range(start, len(self._given)) if self._given[place] in names), None)

    def _hydra(self, original: Callable[..., Any], hydra: Any, /, **kwargs: Any) -> NoReturn:
        from omegaconf import OmegaConf

        groups = hydra.list_all_config_groups()
        chosen = [f"{name}={value}" for name, value in self._overrides.items() if name in groups]
        kwargs["overrides"] = [*kwargs["overrides"], *chosen]
        settings: Any = OmegaConf.to_container(original(hydra, **kwargs))
        del settings["hydra"]
        # argparse takes the overrides only in one piece.
        given = [place + 1 for place, word in enumerate(self._given) if word in kwargs["overrides"]]
        names = [
            "hydra.job.name",
            *(group for group in groups if not group.startswith("hydra")),
            *_keys(settings),
        ]
        self._done(
            Parser("hydra", [Flag(name, [], "override", place=max(given, default=None)) for name in names])
        )


def _argparse_switch(parser: Any, action: Any, words: list[str], place: int | None) -> Iterator[Flag]:
    """True gives the flag, and false its opposite, if the parser has one."""
    for word in words:
        head, dot, last = word[2:].rpartition(".")
        others = [
            other.option_strings[0]
            for other in parser._actions
            if other.dest == action.dest and other.nargs == 0 and other.const is (not action.const)
        ]
        opposites = [f"--{head}{dot}no{joint}{last}" for joint in "-_"]
        opposite = next(filter(parser._option_string_actions.__contains__, [*opposites, *others]), "")
        yield Flag(word, [action.dest] * (action.const is not False), "switch", (), [opposite, word], place)
    if action.const is False and words:  # As `--no-cuda`, for the variable `cuda`.
        yield Flag(action.dest, [], "switch", (), [words[0], opposite], place)


def _keys(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{name}.")


class _Arguments(list[str]):
    """`sys.argv`, which notes whether anything but hvdrl and torch looks past the script's name."""

    read = False

    def _note(self) -> None:
        with suppress(ValueError):
            self.read = self.read or package_of(sys._getframe(2)) not in ("hvdrl", "torch")

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._note()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __len__(self) -> int:
        self._note()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self._note()
        return super().__contains__(word)

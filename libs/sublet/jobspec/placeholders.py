"""Where an array's tasks get their own text: `{}` for the line or the index, and `{name}` for a grid's value.

`{name}` is replaced anywhere in the command, in variables' values and in kept folders. `{}` is common in programs and
in JSON, so in the command it is replaced only as a whole argument, or as a part of a kept folder's path.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sublet.jobspec.grids import NAME

PLAIN = "{}"
# `${name}` is left to the shell, or to Hydra.
_NAMED = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_ANY = re.compile(rf"\{{\}}|{_NAMED.pattern}")


class Texts(NamedTuple):
    """The parts of a job that may have placeholders."""

    command: Sequence[str]
    env: Mapping[str, str]
    keep: Sequence[str]

    def filled(self, plain: str, values: Mapping[str, str]) -> "Texts":
        """One task's texts. What is put in is never searched for placeholders itself."""
        return self._replaced(values, {**values, PLAIN: plain}.__getitem__)

    def used(self, names: Collection[str]) -> Counter[str]:
        """How many times `PLAIN`, and each of these names, would be replaced."""
        found: Counter[str] = Counter()

        def count(name: str) -> str:
            found[name] += 1
            return ""

        self._replaced(names, count)
        return found

    def _replaced(self, names: Collection[str], value_of: Callable[[str], str]) -> "Texts":
        def fill(text: str, plain_at: Collection[int] = ()) -> str:
            def one(found: re.Match[str]) -> str:
                wanted = found[1] in names or found.start() in plain_at
                return value_of(found[1] or PLAIN) if wanted else found[0]

            return _ANY.sub(one, text) if plain_at or (names and "{" in text) else text

        paths = self.kept_paths
        return Texts(
            [value_of(PLAIN) if word == PLAIN else fill(word, _places(word, paths)) for word in self.command],
            {name: fill(value) for name, value in self.env.items()},
            [fill(path, _places(path, [PLAIN])) for path in self.keep],
        )

    @property
    def kept_paths(self) -> set[str]:
        """The kept paths that have `{}`, each also as far as its first `{}`: `runs/{}/best` and `runs/{}`."""
        whole = [path for path in self.keep if PLAIN in path]
        return {*whole, *(path.partition(PLAIN)[0] + PLAIN for path in whole)} - {PLAIN}

    def scripts_with_kept_paths(self) -> list[str]:
        """The arguments that hold several words, among which `{}` would be replaced."""
        paths = self.kept_paths
        return [word for word in self.command if _places(word, paths) and len(word.split()) > 1]

    def warnings(self, names: Collection[str]) -> list[str]:
        """Advice on what looks like a placeholder in the command, and will reach the program as it is."""
        words = [it for it in self.filled("0", dict.fromkeys(names, "0")).command if "SUBLET_TASK_" not in it]
        found = []
        if any(PLAIN in it for it in words):
            found.append(
                "{} is replaced only where it is a whole argument, or in a kept folder's path; elsewhere, use "
                "--grid seed=1,2,3 with --seed={seed}, or a shell, like: sh -c 'python train.py --seed=$SUBLET_TASK_ID'"
            )
        if names and (unknown := names_in(it for it in words if len(it.split()) == 1)):
            found.append(f"{{{unknown[0]}}} stays as it is, since the grid has no {unknown[0]}")
        return found


def names_in(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in _NAMED.findall(text)]


def _places(word: str, paths: Collection[str]) -> Collection[int]:
    """Where a word has `{}` as a part of one of these paths."""
    if not paths or PLAIN not in word:
        return ()
    return {
        found.start() + inner.start()
        for path in paths
        if path in word
        for found in re.finditer(re.escape(path), word)
        for inner in re.finditer(re.escape(PLAIN), path)
    }

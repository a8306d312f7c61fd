"""The choices that one seed makes."""

import itertools
import random
import re
import textwrap

_ALTERNATIVES = re.compile(r"<<((?:(?!<<|>>).)*)>>", re.S)


class Draws:
    """Uses Random.random() alone: only its stream is the same in every Python version."""

    def __init__(self, seed):
        self._random = random.Random(seed).random
        self._numbers = itertools.count(1)
        self.parts = []

    def chance(self, probability):
        return self._random() < probability

    def one_of(self, options):
        return options[int(self._random() * len(options))]

    def text(self, template):
        """Each <<a|b>> becomes one of its alternatives, and each SEED a number of its own."""
        text = textwrap.dedent(template).strip("\n").rstrip()
        while _ALTERNATIVES.search(text):
            text = _ALTERNATIVES.sub(lambda found: self.one_of(found[1].split("|")), text)
        text = re.sub(r"\bSEED\b", lambda _: str(next(self._numbers)), text)
        return "\n".join(line for line in text.split("\n") if not line.isspace())

    def part(self, table, names=None):
        """The text of one of a table's templates. Its name is added to `parts`."""
        self.parts.append(self.one_of(names or list(table)))
        return self.text(table[self.parts[-1]])


def under(header, body):
    return header + "\n" + textwrap.indent(body, "    ")

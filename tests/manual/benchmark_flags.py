"""Takes each command line of a benchmark as far as its own parser, and prints its name if that accepts it."""

import re
import runpy
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path
from unittest import mock

COMMAND = re.compile(r"python3? (?:-m )?benchmarks[./](\w+)(?:\.py)?(.*)")


class Parsed(Exception):
    pass


def then_leave(parse):
    def method(parser):
        mock.patch.stopall()  # One method calls the other.
        raise Parsed(parse(parser))

    return method


if __name__ == "__main__":
    sys.modules |= {"torch": mock.MagicMock(), "transformers": mock.MagicMock()}  # The peers are not run.
    for name, flags in [COMMAND.search(line).groups() for line in sys.argv[1:]]:
        source = Path("benchmarks", f"{name}.py")
        sys.argv = [str(source), *shlex.split(flags, comments=True)]
        if not re.search(r"\.parse_(known_)?args\(\)", source.read_text("utf-8")):
            assert not sys.argv[1:], f"{source} takes no flags"
            print(name)
            continue
        for method in ("parse_args", "parse_known_args"):
            mock.patch.object(ArgumentParser, method, then_leave(getattr(ArgumentParser, method))).start()
        try:
            runpy.run_path(str(source), run_name="__main__")
        except Parsed:
            print(name)

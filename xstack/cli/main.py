"""The `xstack` command."""

import argparse
import io
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NoReturn

import xstack
from xstack.errors import InputError
from xstack.settings import Detection, Forcing, Injection, Matching, Reading, Resources, span


class _Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that `--angle -20:20` is a value

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _add_settings(parser: argparse.ArgumentParser, *kinds: type) -> None:
    for kind in kinds:
        group = parser.add_argument_group(kind.__name__.lower())
        for option in fields(kind):
            flag, details = option.name.replace("_", "-"), dict(option.metadata)
            if details["type"] is not bool:
                shown = "{:g}:{:g}".format(*option.default) if isinstance(option.default, tuple) else option.default
                details["help"] += "" if shown is None else f" (default {shown})"
                group.add_argument(f"--{flag}", **details)
            elif option.default:
                group.add_argument(
                    f"--no-{flag}", dest=option.name, action="store_false", help=f"do not {details['help']}"
                )
            else:
                group.add_argument(f"--{flag}", action="store_true", help=details["help"])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="xstack", description=xstack.__doc__)
    parser.add_argument("--version", action="version", version=f"xstack {xstack.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo, ingest, info, search, completeness, report, ades, verify, run, ephemeris, stack = (
        commands.add_parser(name, help=purpose, description=purpose)
        for name, purpose in (
            ("demo", "make a small night, search it, and print what was planted and found"),
            ("ingest", "read FITS exposures into a Zarr cube"),
            ("info", "show what was read, measured and assumed for each exposure"),
            ("search", "find moving sources"),
            ("completeness", "add fakes, search for them, and count what is missed"),
            ("report", "write RUN/report.html, in which to look at the candidates and mark them"),
            ("ades", "write the candidates' astrometry for the Minor Planet Center; nothing is sent"),
            ("verify", "check the evidence bundles against their hashes, and recompute their scores"),
            ("run", "take the fields of a recipe through ingest, search and completeness"),
            ("ephemeris", "predict where objects with known orbits appear"),
            ("stack", "stack along known orbits, and measure each object or limit its flux"),
        )
    )
    for command in (ingest, info, search, completeness, stack):
        command.add_argument(
            "inputs", nargs="+", metavar="INPUT", help="FITS files, a folder, a quoted glob, or a cube"
        )
    demo.add_argument("-o", "--output", metavar="DIR", default="xstack-demo", help="default xstack-demo")
    ingest.add_argument("-o", "--output", metavar="CUBE", required=True, help="the cube to write")
    search.add_argument("-o", "--output", metavar="RUN", help="the folder for the results")
    for command in (completeness, stack):
        command.add_argument("-o", "--output", metavar="RUN", required=True, help="the folder for the results")
    for command in (report, ades, verify):
        command.add_argument("run", metavar="RUN", help="the folder of a search, or of a recipe")
    for command in (report, ades):
        command.add_argument("--verdicts", metavar="FILE", help="a reviewer's verdicts (default RUN/verdicts.csv)")
    ades.add_argument("--header", metavar="FILE.toml", required=True, help="the site, the people and the telescope")
    ades.add_argument("-o", "--output", metavar="FILE.xml|FILE.psv", required=True, help="the file to write")
    for command in (ephemeris, stack):
        command.add_argument("--orbits", metavar="FILE", required=True, help="in one of Sorcha's formats, or MPCORB")
    ephemeris.add_argument("--site", metavar="CODE", help="an MPC code, or LON,LAT[,HEIGHT_M]")
    ephemeris.add_argument("--times", metavar="FILE", required=True, help="one MJD UTC a line, or a table")
    ephemeris.add_argument("-o", "--output", metavar="FILE.ecsv", required=True, help="the file to write")
    for command in (demo, ingest, search, completeness, ades, ephemeris, stack):
        command.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    run.add_argument("recipe", metavar="RECIPE.toml", help="the fields, their settings and the output folder")
    run.add_argument("--overwrite", action="store_true", help="replace results that this recipe did not make")
    info.add_argument("--json", action="store_true", help="print JSON")
    search.add_argument("--plan", action="store_true", help="print the threshold, depth and cost, and stop")
    for motion in (command.add_argument_group("motion") for command in (search, completeness)):
        add = motion.add_argument
        add("--rate", type=span, metavar="LO:HI", help="straight lines, from the slowest to the fastest speed")
        add("--rate-unit", choices=("arcsec/h", "pix/h"), help="default arcsec/h")
        add("--angle", type=span, metavar="LO:HI", help="degrees from north through east (default all)")
        add("--distance", type=span, metavar="LO:HI", help="or bound orbits, at these au from the Sun")
        add("--inclination", type=span, metavar="LO:HI", help="degrees to the ecliptic (default all)")
        add("--nearest", type=float, metavar="AU", help="least distance from the observer (default 0.25)")
    _add_settings(demo, Resources)
    _add_settings(ingest, Reading, Resources)
    _add_settings(info, Reading, Resources)
    _add_settings(search, Detection, Matching, Reading, Resources)
    _add_settings(stack, Forcing, Reading, Resources)
    _add_settings(completeness, Injection, Detection, Reading, Resources)
    _add_settings(run, Resources)
    return parser


def _motion(options: dict[str, Any]) -> "xstack.Linear | xstack.Orbits":
    from xstack.motion.choice import take_motion

    return take_motion(options)


def _search(options: dict[str, Any]) -> str:
    from xstack.known.text import missed
    from xstack.present import text

    motion = _motion(options)
    inputs, output, overwrite = (options.pop("inputs"), options.pop("output", None), options.pop("overwrite", False))
    if options.pop("plan", False):
        return text.plan(xstack.plan(inputs, motion, **options))
    if output is None:
        raise InputError("Name a folder for the results with -o RUN.")
    table = xstack.search(inputs, motion, output=output, overwrite=overwrite, **options)
    return text.candidates(table, output) + (f"\n{missed(table.known, output)}" if "known" in options else "")


def _recipe(options: dict[str, Any]) -> str:
    from xstack.present import text

    logging.getLogger("xstack.recipes").setLevel(logging.INFO)
    table = xstack.run(**options)
    if not table.meta["failed"]:
        return text.fields(table)
    with suppress(BrokenPipeError):  # which would hide the failure
        print(text.fields(table), flush=True)
    raise InputError(text.failures(table))


def _run(command: str, options: dict[str, Any]) -> str:
    from xstack.known.text import stacks
    from xstack.present import text

    if command == "stack":
        return stacks(xstack.stack(options.pop("inputs"), **options), options["output"])
    if command == "search":
        return _search(options)
    if command == "completeness":
        grid = xstack.completeness(options.pop("inputs"), _motion(options), **options)
        return text.completeness(grid, options["output"])
    if command == "report":
        return f"Report: {xstack.report(**options)}"
    if command == "ades":
        return text.observations(xstack.ades(**options), options["output"])
    if command == "ephemeris":
        return f"{len(xstack.ephemeris(**options)):,} rows: {options['output']}"
    if command == "verify":
        return f"{len(xstack.verify(**options))} bundles match their hashes, their rows and their scores."
    if command == "run":
        return _recipe(options)
    if command == "demo":
        return text.demo(xstack.demo(**options), options["output"])
    if command == "ingest":
        return text.cube(xstack.ingest(**options), options["output"])
    show = text.as_json if options.pop("json", False) else text.exposures
    return show(xstack.info(options.pop("inputs"), **options))


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale lacks must not lose the summary.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = vars(build_parser().parse_args(arguments))
        print(_run(options.pop("command"), options))
    except BrokenPipeError:
        return 0
    except (InputError, OSError) as error:
        print(f"xstack: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("xstack: interrupted. Run the same command again to resume.", file=sys.stderr)
        return 130
    return 0

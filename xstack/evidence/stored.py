"""A finished search, read back from its folder. Whatever is read is first checked against its hash."""

from dataclasses import dataclass
from functools import cached_property

from astropy.table import QTable

from xstack.candidates.table import RESULT, from_ecsv, read_table
from xstack.errors import InputError
from xstack.evidence.bundle import BUNDLES, EXPOSURES, MANIFEST, SCORES, Bundle, bundle_name, sha256
from xstack.paths import Location, Name, is_file, reaching, resolve

__all__ = ["EXPOSURES", "SCORES", "Run", "open_run"]


@dataclass(frozen=True)
class Run:
    """The folder of one search, or of a recipe, whose rows lead to its fields' folders."""

    folder: Location
    candidates: QTable

    @cached_property
    def fields(self) -> dict[str, "Run"]:
        """Those of a recipe's fields that did not fail. Empty for one search."""
        names = set(self.candidates["field"]) if "field" in self.candidates.colnames else set()
        names |= {
            name for name, status in self.candidates.meta.get("fields", {}).items() if status["state"] != "failed"
        }
        return {str(name): open_run(self.folder / "fields" / name) for name in sorted(names)}

    @cached_property
    def hashes(self) -> dict[str, str]:
        """By file name. Empty for a recipe's own table, and for a result of format 1."""
        if not (wanted := self.candidates.meta.get("evidence")):
            return {}
        return {line[66:]: line[:64] for line in self._checked(MANIFEST, wanted).decode().splitlines()}

    def _checked(self, name: str, wanted: str) -> bytes:
        try:
            with reaching(path := self.folder / BUNDLES / name):
                content = path.read_bytes()
        except FileNotFoundError:
            raise InputError(f"{path} is missing.") from None
        if sha256(content) != wanted:
            raise InputError(f"{path} does not match its hash, so it has changed since the search.")
        return content

    def read(self, name: str) -> bytes | None:
        """None if the search wrote no such file."""
        return self._checked(name, self.hashes[name]) if name in self.hashes else None

    def table(self, name: str) -> QTable | None:
        """`SCORES` or `EXPOSURES`."""
        return None if (content := self.read(name)) is None else from_ecsv(content)

    def source(self, index: int) -> tuple["Run", str]:
        """The search that gave a row of the table, and the name of the row's bundle there."""
        row = self.candidates[index]
        if self.fields:
            return self.fields[row["field"]], bundle_name(row["field_id"])
        return self, bundle_name(row["id"])

    def digest(self, index: int) -> str:
        """The hash of a row's bundle; empty if it has none."""
        run, name = self.source(index)
        return run.hashes.get(name, "")

    def bundle(self, index: int) -> Bundle | None:
        run, name = self.source(index)
        return None if (content := run.read(name)) is None else Bundle.from_bytes(content)


def open_run(name: Name) -> Run:
    folder = resolve(name)
    folder = folder.parent if folder.name == RESULT else folder
    if not is_file(folder / RESULT):
        hint = "Run the same search again to finish it" if (folder / "unfinished").exists() else "Name a search's -o"
        raise InputError(f"{folder} holds no {RESULT}. {hint}.")
    try:
        return Run(folder, read_table(folder))
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / RESULT} is not a table of candidates that xstack can read: {error}") from error

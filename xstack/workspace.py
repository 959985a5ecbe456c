"""The folder of an unfinished job: which job it is, which run owns it, and which of its tasks are finished."""

import glob
import io
import json
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from xstack.errors import InputError, RunError
from xstack.paths import DRAFT, Location, files_under, is_local, locate, reaching, remove, write_whole

Arrays = dict[str, Any]
_PREFIX = "xstack-"
_running: set[str] = set()  # the tokens of this process's runs


@dataclass
class Workspace:
    root: Location
    name: str  # of the job's own folder, so that stray tasks of an earlier job cannot write into it
    token: str  # of this run
    resumed: bool
    _saved: int = field(default=0, init=False)

    @property
    def folder(self) -> Location:
        return self.root / self.name

    @cached_property
    def finished(self) -> dict[str, Arrays]:
        """What earlier runs of this job saved, by name. The latest record stands."""
        found: dict[str, Arrays] = {}
        records = [name for name in files_under(self.folder / "ledger") if name.endswith(".npz")]
        self._saved = len(records)
        for _, content in sorted(
            zip(records, self.root.fs.cat_ranges(records, None, None, on_error="raise"), strict=True)
        ):
            with np.load(io.BytesIO(content)) as saved:
                for key, value in saved.items():
                    task, _, name = key.partition("/")
                    found.setdefault(task, {})[name] = value
        return found

    def save(self, results: Mapping[str, Arrays]) -> None:
        """Record finished tasks, in one file."""
        arrays = {f"{task}/{name}": value for task, result in results.items() for name, value in result.items()}
        np.savez(content := io.BytesIO(), **arrays)
        self._saved += 1
        write_whole(self.folder / "ledger" / f"{self._saved:09d}-{self.token}.npz", content.getbuffer())

    def adopt(self, scratch: Location) -> None:
        """Delete a folder elsewhere along with this one."""
        if scratch != self.folder:
            write_whole(
                self.root / f"{_PREFIX}{uuid.uuid4().hex}.elsewhere", str(scratch).encode(errors="surrogateescape")
            )

    def is_owner(self) -> bool:
        return _read(self.root / "owner.json").get("token") == self.token

    def require_owner(self) -> None:
        """A run on another machine cannot be told from a dead one, so the later of two runs wins."""
        if not self.is_owner():
            raise RunError(f"Another run has taken over {self.root}, so this one has stopped and written no result.")


def _read(path: Location) -> dict[str, Any]:
    try:
        with reaching(path.parent):
            return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is in the way, and xstack did not make it. Choose another output.") from error


def _process(pid: int) -> dict[str, Any]:
    """What tells a live process from any other that has had its number."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return {"host": socket.gethostname(), "pid": pid, "started": round(process.create_time())}
    return {}


def _discard(root: Location, name: str) -> None:
    for note in root.glob(f"{_PREFIX}*.elsewhere"):
        if (scratch := locate(note.read_bytes().decode(errors="surrogateescape"))).name == name:
            remove(scratch)
    remove(root / "job.json")  # First, so that an interruption cannot leave a job whose data are gone.
    try:
        remove(root)
    except OSError:  # A stray task may still be writing there.
        remove(root / "owner.json")


def _open(root: Location, wanted: dict[str, Any], token: str, *, overwrite: bool) -> Workspace:
    if not is_local(root) and glob.has_magic(root.path):  # fsspec would copy and delete whatever matches.
        raise InputError(f"{root.parent}: a URL to write to may not hold *, ? or [. Choose another output.")
    record, claim = _read(root / "job.json"), _read(root / "owner.json")
    owner = claim.get("process")
    # A run that lost its store could not withdraw its claim, and in a notebook its process lives on.
    ended = owner == _process(psutil.Process().pid) and claim.get("token") not in _running
    if owner and owner == _process(owner["pid"]) and not ended:
        raise InputError(
            f"Another run (process {owner['pid']}) is writing to {root.parent}. Wait, or choose another output."
        )
    if record and (found := record.get("job", {})) != wanted:
        if not (overwrite and "name" in record):
            changed = ", ".join(key for key in wanted | found if found.get(key) != wanted.get(key))
            raise InputError(
                f"{root} holds an interrupted run with other settings ({changed}). "
                "Repeat those settings to resume it, or start afresh with --overwrite."
            )
        _discard(root, record["name"])
        record = {}
    if not record and root.exists():
        ours = (_PREFIX, DRAFT, "owner.json", "job.json")
        if root.is_file() or not all(path.name.startswith(ours) for path in root.iterdir()):
            raise InputError(f"{root} is in the way, and xstack did not make it. Choose another output.")
    work = Workspace(root, record.get("name", _PREFIX + uuid.uuid4().hex), token, resumed=bool(record))
    me = {"token": work.token, "process": _process(psutil.Process().pid)}
    write_whole(root / "owner.json", json.dumps(me).encode())
    return work


def _close(work: Workspace, *, discard: bool) -> None:
    with reaching(root := work.root):
        if work.is_owner():
            _discard(root, work.name) if discard else remove(root / "owner.json")
        elif _read(root / "job.json").get("name") != work.name:  # Its last tasks wrote after a rival tidied up.
            with suppress(OSError):
                remove(work.folder)
                root.rmdir(recursive=False)


@contextmanager
def workspace(
    root: Location, signature: Mapping[str, Any], *, overwrite: bool, kept: bool = True
) -> Iterator[Workspace]:
    """A folder for unfinished work. If `kept`, it outlives an interruption and admits only the same job again."""
    wanted = json.loads(json.dumps(signature))
    with ExitStack() as scope:
        _running.add(token := uuid.uuid4().hex)
        scope.callback(_running.discard, token)
        with reaching(root):
            work = _open(root, wanted, token, overwrite=overwrite)
        try:
            if not work.resumed:
                write_whole(root / "job.json", json.dumps({"name": work.name, "job": wanted}).encode())
            with reaching("An object store"):
                yield work
        except BaseException as error:
            # After bad input the corrected command will differ, so there is nothing to resume.
            with suppress(OSError):  # The first failure is the one to report.
                _close(work, discard=not kept or (isinstance(error, InputError) and not work.resumed))
            raise
        _close(work, discard=True)

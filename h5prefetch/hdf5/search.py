"""Spreads the matching of patterns over workers: files in groups, and large groups in slices."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import force_setattr, replace

from h5prefetch.errors import DamagedError, UsageError
from h5prefetch.hdf5.requests import Branch, Find, Found, Rules, Workers
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.names import match_key
from h5prefetch.model.urls import is_url
from h5prefetch.storage.remote import current
from h5prefetch.storage.rights import User

Progress = Callable[[int, int], None]

_FILES_A_CALL = 128
_LINKS_A_CALL = 512
_MATCH_BYTES = 450
_STAMP_BYTES = 250
_FOUND = msgspec.msgpack.Decoder(Found)


class Query(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    patterns: tuple[bytes, ...]
    attribute: bytes | None = None
    user: User | None = None
    """What is found for one user is never reused for another."""


class FileMatches(msgspec.Struct, gc=False):
    """Everything that a query matched in one file. See `Found`."""

    cwd: bytes
    layouts: list[tuple[int, bytes, Layout]] = []
    values: list[tuple[int, bytes, bytes]] = []
    stamps: list[Stamp] = []
    settled: bool = True

    @property
    def nbytes(self) -> int:
        """Roughly the memory that this holds."""
        matches = len(self.layouts) + len(self.values)
        contents = sum(len(value) for _, _, value in self.values)
        return matches * _MATCH_BYTES + len(self.stamps) * _STAMP_BYTES + contents


class _Job(NamedTuple):
    first: int
    """The index of the request's first file."""
    request: Find

    @property
    def size(self) -> int:
        return len(self.request.branch.links if self.request.branch else self.request.files)


class Search:
    """One query over some files."""

    def __init__(
        self, workers: Workers, files: list[bytes], query: Query, cwd: bytes, rules: Rules
    ) -> None:
        if not query.patterns:
            raise UsageError("the list of dataset paths is empty; name at least one")
        self._workers = workers
        self._files = files
        self._template = Find([], list(query.patterns), cwd, rules, query.attribute)
        self._findings = [FileMatches(cwd) for _ in files]
        self._shared: dict[Any, Any] = {}

    def run(self, progress: Progress) -> list[FileMatches]:
        """Findings for each file. Errors come in the order of the files."""
        count, step = len(self._files), _FILES_A_CALL
        if is_url(self._files[0]):  # Even a few take long enough to be worth every worker.
            step = min(step, -(-count // self._workers.processes))
        jobs = [self._job(at, self._files[at : at + step]) for at in range(0, count, step)]
        done, total = 0, len(self._files)
        while jobs:
            later: list[_Job] = []
            for job, frames in zip(jobs, self._answers(jobs), strict=True):
                more = [new for frame in frames for new in self._take(job, _FOUND.decode(frame))]
                later += more
                done += job.size
                total += sum(new.size for new in more)
                progress(done, total)
            jobs = later
        for file, findings in zip(self._files, self._findings, strict=True):
            self._finish(file, findings)
        return self._findings

    def _job(self, first: int, files: list[bytes], branch: Branch | None = None) -> _Job:
        request = replace(self._template, files=files, branch=branch)
        if branch is not None:
            request.patterns = []
        return _Job(first, request)

    def _answers(self, jobs: list[_Job]) -> Iterator[list[bytes]]:
        if len(jobs) == 1 or self._workers.processes == 1:
            yield from map(self._call, jobs)
            return
        threads = current.thread_pool(self._workers.processes, "h5prefetch-search")
        try:
            yield from threads.map(self._call, jobs)
        finally:
            threads.shutdown(cancel_futures=True)

    def _call(self, job: _Job) -> list[bytes]:
        try:
            return self._workers.call(job.request)
        except DamagedError:
            # A crash does not say which of the files caused it.
            if len(job.request.files) > 1:
                for file in job.request.files:
                    self._workers.call(self._job(0, [file]).request)
            raise

    def _take(self, job: _Job, found: Found) -> list[_Job]:
        """Record one frame, and give the jobs that it leaves to do."""
        file = job.first + found.file
        findings = self._findings[file]
        for _, _, layout in found.layouts:
            self._share(layout)
        findings.layouts += found.layouts
        findings.values += found.values
        findings.stamps += [self._shared.setdefault(stamp, stamp) for stamp in found.stamps]
        findings.settled &= found.settled
        return [
            self._job(file, [self._files[file]], replace(branch, links=links))
            for branch in found.branches
            for links in _slices(branch.links, _LINKS_A_CALL)
        ]

    def _share(self, layout: Layout) -> None:
        """Hold one copy of what layouts have in common, which halves their memory."""
        for name in ("file", "shape", "dtype", "chunks", "filters"):
            if value := getattr(layout, name):
                force_setattr(layout, name, self._shared.setdefault(value, value))

    def _finish(self, file: bytes, findings: FileMatches) -> None:
        if len(findings.stamps) > 1:
            findings.stamps = list(dict.fromkeys(findings.stamps))
        matches: list[Any] = findings.layouts or findings.values
        if len(matches) > 1:
            patterns = self._template.patterns
            matches.sort(key=lambda match: (match[0], match_key(patterns[match[0]], match[1])))
        elif not matches:
            self._workers.call(replace(self._template, files=[file], explain=True))


def _slices(items: list[Any], step: int) -> list[list[Any]]:
    return [items[start : start + step] for start in range(0, len(items), step)]

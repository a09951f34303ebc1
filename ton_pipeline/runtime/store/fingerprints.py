"""Content hashes of users' files, which are read again only when their size or times change."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json, write_memo


def fingerprint(project: Project, paths: Iterable[Path]) -> str:
    """One hash over the content of files and folders. Where they lie does not count, so a project can move."""
    roots = [str(path) for path in paths]
    memo_file = project.cache / "fingerprints" / f"{digest(roots[:1])}.json"
    known: dict[str, list[int | str]] = read_json(memo_file, {})
    seen, contents = {}, []
    for index, root in enumerate(roots):
        for file in _files(root):
            stat = os.stat(file)
            stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            entry = known.get(file, [])
            seen[file] = entry if entry[:3] == stamp else [*stamp, file_digest(Path(file))]
            contents.append((index, file[len(root) :], seen[file][3]))
    if any(known.get(file) != entry for file, entry in seen.items()):
        write_memo(memo_file, known | seen)
    return digest(contents)


def _files(root: str) -> Iterator[str]:
    if os.path.isfile(root):
        yield root
    visited = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(os.path.join(folder, name)) not in visited
        )
        files = (os.path.join(folder, name) for name in sorted(names) if name[0] != ".")
        yield from filter(os.path.isfile, files)

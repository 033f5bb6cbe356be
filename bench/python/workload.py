"""The files that the harness generated, and the check that a reader got exactly them."""

from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from crc32c import crc32c


class Workload:
    """A directory with `tree/` and `files.tsv`. A file's number is its line in that list."""

    def __init__(self, folder: str, files: int | None = None) -> None:
        """Takes only the first `files`, if that is given."""
        self.tree = Path(folder, "tree")
        cells = Path(folder, "files.tsv").read_text().split()[: files and 3 * files]
        self.paths = cells[0::3]
        # Forked workers would copy the pages of a list by counting references.
        self._sizes = array("Q", map(int, cells[1::3]))
        self._checksums = array("I", map(int, cells[2::3]))
        self.total_bytes = sum(self._sizes)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, number: int) -> bytes:
        return (self.tree / self.paths[number]).read_bytes()

    def check(self, files: Iterable[tuple[int, bytes]]) -> list[int]:
        """Gives the numbers of `files`, once each has the right length and checksum."""
        sizes, checksums, numbers = self._sizes, self._checksums, []
        for number, contents in files:
            if len(contents) != sizes[number] or crc32c(contents) != checksums[number]:
                raise RuntimeError(f"{self.paths[number]} arrived with the wrong bytes")
            numbers.append(number)
        return numbers

    def check_samples(self, samples: Sequence[dict]) -> list[int]:
        """The same for samples of a `phdfs.Dataset`, whose keys end in `NNNNNNN.jpg`."""
        return self.check([(int(sample["key"][-11:-4]), sample["data"]) for sample in samples])

    def check_columns(self, batch: dict[str, list]) -> list[int]:
        """The same for such samples after torch's default collation."""
        return self.check(
            zip([int(key[-11:-4]) for key in batch["key"]], batch["data"], strict=True)
        )

    def check_windows(self, windows: Iterable[Any]) -> list[int]:
        """Windows of tokens do not say which file they were, so this gives their checksums."""
        return list(map(crc32c, windows))

    def expect_each_window_once(self, checksums: list[int]) -> None:
        if sorted(checksums) != sorted(self._checksums):
            raise RuntimeError(
                f"{len(checksums)} windows arrived, and not each of {len(self)} once"
            )

    def expect_each_once(self, numbers: list[int]) -> None:
        if sorted(numbers) != list(range(len(self))):
            raise RuntimeError(f"{len(numbers)} files arrived, and not each of {len(self)} once")

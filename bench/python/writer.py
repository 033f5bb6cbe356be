"""writer.py PATH FILES BYTES: stores made-up files through `phdfs.Writer`, a thousand a folder."""

import os
import sys

import phdfs


def main(path: str, files: int, size: int) -> None:
    pool = os.urandom(size + files)
    with phdfs.Writer(path) as writer:
        for number in range(files):
            writer.write(f"{number // 1000:04}/{number:07}.bin", pool[number : number + size])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

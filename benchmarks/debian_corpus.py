"""Join the text in Debian's packages into a corpus for caches.py: prose first, then code."""

import argparse
import gzip
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cache_formats.support.files import replacing

PACKAGES = {
    "dict-gcide": "*.dict.dz",
    "dict-wn": "*.dict.dz",
    "linux-doc-6.1": "*.rst.txt",
    "anarchism": "*.md*",
    "python3.11-doc": "*.rst.txt",
    "perl-doc": "*.pod",
    "gcc-12-source": "gcc-*.tar.xz",
}


def contents(path: Path) -> Iterator[bytes]:
    if path.name.endswith(".tar.xz"):
        with tarfile.open(path, "r|xz") as archive:
            yield from (
                file.read()
                for entry in archive
                if entry.isfile() and (file := archive.extractfile(entry))
            )
    else:
        yield (
            gzip.decompress(path.read_bytes())
            if path.suffix in (".gz", ".dz")
            else path.read_bytes()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", type=int, default=1000, help="MB, after which no package starts")
    options = parser.parse_args()
    with replacing(options.output) as output:
        for package, pattern in PACKAGES.items():
            if output.tell() > options.size * 1e6:
                break
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
                subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), folder], check=True)
                for path in filter(Path.is_file, sorted(Path(folder).rglob(pattern))):
                    for content in contents(path):
                        if b"\0" not in content:
                            output.write(content.decode(errors="ignore").replace("\r", "").encode())
            print(f"{package}: {output.tell() / 1e6:.0f} MB so far")


if __name__ == "__main__":
    main()

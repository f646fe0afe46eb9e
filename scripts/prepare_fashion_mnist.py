"""Prepare tfds's full `fashion_mnist` from Debian's `dataset-fashion-mnist`, with no network.

    python scripts/prepare_fashion_mnist.py [DATA_DIR]

DATA_DIR defaults to tfds's own folder, where `gacli train dataset=fashion_mnist` looks.
"""

import struct
import sys
import tempfile
from pathlib import Path

import tensorflow_datasets as tfds

SOURCE = Path("/usr/share/datasets/fashion-mnist")
PUBLISHED_MTIMES = {"train": 1504176606, "t10k": 1504176627}
HAS_NAME = 0x08


def as_published(path: Path) -> bytes:
    """Put back the name and time that Debian strips from a gzip header, so the checksum matches."""
    content = path.read_bytes()
    flags_and_time = struct.pack("<BI", HAS_NAME, PUBLISHED_MTIMES[path.name.split("-")[0]])
    return content[:3] + flags_and_time + content[8:10] + f"{path.stem}\0".encode() + content[10:]


if __name__ == "__main__":
    archives = sorted(SOURCE.glob("*-ubyte.gz"))
    if len(archives) != 4:
        sys.exit(f"{SOURCE} lacks the data. Install it: apt install dataset-fashion-mnist")
    with tempfile.TemporaryDirectory() as scratch:
        for archive in archives:
            Path(scratch, archive.name).write_bytes(as_published(archive))
        builder = tfds.builder("fashion_mnist", data_dir=sys.argv[1] if sys.argv[1:] else None)
        builder.download_and_prepare(
            download_dir=scratch,
            download_config=tfds.download.DownloadConfig(
                manual_dir=scratch, try_download_gcs=False
            ),
        )

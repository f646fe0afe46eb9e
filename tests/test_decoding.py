"""Data files and YAML files are decoded alike, whichever editor saved them."""

import random
import tracemalloc

import pytest

from gacli.config.yaml_file import read_text
from gacli.errors import UserError
from gacli.records import read_lines

WESTERN = ["café", "Größe", "€", "“año”", "m²", "«CAFÉ»", "12", "BMI"]
OTHER = [*WESTERN, "日本語", "данные", "😀", '<meta charset="windows-1252">']
WORDS = {
    "windows-1252": WESTERN,
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"], OTHER),
}


@pytest.fixture
def save(tmp_path):
    def write(content):
        (path := tmp_path / "file").write_bytes(content)
        return path

    return write


def text_of(path):
    return "".join(read_lines(path, None))


@pytest.mark.parametrize("encoding", WORDS)
def test_short_and_long_files_read_back(save, encoding):
    rng = random.Random(0)
    for count in [1] * 20 + [3] * 20 + [50, 9000]:
        rows = ([f"row {n}", *rng.choices(WORDS[encoding], k=2)] for n in range(count))
        text = "".join(",".join(row) + "\n" for row in rows)
        path = save(text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding))
        assert text_of(path) == text
        assert count == 9000 or read_text(path) == text


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize("offset", [2**16 - 1, 2**16, 2**19])
def test_the_first_accent_may_lie_deep_in_a_file(save, encoding, offset):
    text = ("1,b\n" * offset)[:offset] + "é\n"
    assert text_of(save(text.encode(encoding))) == text


def test_a_closing_ctrl_z_does_not_hide_the_encoding(save):
    assert read_text(save("name: café\r\n\x1a".encode("cp1252"))) == "name: café\n"


def test_a_bad_byte_in_a_config_is_refused(save):
    with pytest.raises(UserError, match="line 2: this is not utf-8 text"):
        read_text(save("name: thé\n".encode() + b"label: caf\xe9\n"))


@pytest.mark.parametrize("between", [0, 10_000])
def test_a_stray_byte_in_utf_8_is_refused_by_its_line(save, between):
    rows = [b"name\n", b"caf\xe9\n", b"1,b\n" * between, "thé\n".encode()]
    with pytest.raises(UserError, match="line 2: this is not utf-8 text"):
        text_of(save(b"".join(rows)))


def test_a_large_file_is_streamed(save):
    line = "thé".ljust(999) + "\n"
    text_of(save(line.encode("cp1252")))  # chardet loads its models
    path = save(line.encode("cp1252") * 10_000)
    tracemalloc.start()
    try:
        assert sum(found == line for found in read_lines(path, None)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()

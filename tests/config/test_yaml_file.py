import random

import pytest
import yaml

from gacli.config.yaml_file import dump_yaml, read_yaml
from gacli.errors import UserError


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        file = tmp_path / "a.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_yaml(file)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    text = "# café\nname: données\nrate: 1e-3\n".replace("\n", newline)
    assert read(text.encode(encoding)) == {"name": "données", "rate": 0.001}


def test_values_mean_what_they_look_like(read):
    values = read("[1e-3, 1E5, .5, -2., 1_000, 010, 1:30, 2024-01-01, no, ~]")
    assert values == [0.001, 100000.0, 0.5, -2.0, 1000, "010", "1:30", "2024-01-01", False, None]


def test_no_break_spaces_count_as_spaces_except_in_a_value(read):
    assert read("a:\xa0\n\xa0\xa0b:\xa0c\xa0d") == {"a": {"b": "c\xa0d"}}


def test_anchors_and_merges_work(read):
    assert read("a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}")["b"] == {"x": 1, "y": 2}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: 'a' is given twice"),
        ("a:\n\tb: 1", "line 2.*not tabs"),
        ('a: "C:\\Users"', "single quotes"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: \x00", "is not YAML"),
        ("[" * 100_000, "limit of 32 levels"),
        (CHAIN, "limit of 32 levels"),
        (BOMB, "limit of 20,000 values"),
        ("a: &a [*a]", "used inside itself"),
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(read, text, expected):
    with pytest.raises(UserError, match=expected):
        read(text)


def test_what_is_written_reads_back_here_and_in_stock_yaml(read):
    draw = random.Random(0)
    texts = [
        "".join(draw.choices("01e.-_:x #'\"\n\r\x85é", k=draw.randint(0, 5))) for _ in range(900)
    ]
    values = [*texts, "null", "yes", *(draw.random() * 10.0**power for power in range(-30, 30))]
    assert read(dump_yaml(values)) == yaml.safe_load(dump_yaml(values)) == values

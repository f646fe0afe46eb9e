"""`dataset=tagged_text`: the same sentences in the forms that people have them in."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gacli import data
from gacli.config.schema.datasets.tagged_text import TaggedTextConfig
from gacli.data.codec import codec_for
from gacli.data.tagged_text.texts import Text, find_words
from gacli.data.tagged_text.windows import cut_windows, tokenize
from gacli.data.targets.tags import Tags
from gacli.data.text.codec import ByteTokenizer
from gacli.errors import UserError

EXPECTED = ['Ada/B-PER King/I-PER Bob/B-PER " left', "# Zürich/B-LOC ,"]
WORDS = [["Ada", "King", "Bob", '"', "left"], ["#", "Zürich", ","]]
IOB2 = [["B-PER", "I-PER", "B-PER", "O", "O"], ["O", "B-LOC", "O"]]
SPANS = [[[0, 8, "PER"], [9, 12, "PER"]], [[2, 8, "LOC"]]]
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NUMBERS = [list(map(NAMES.index, tags)) for tags in IOB2]
TEXTS = list(map(" ".join, WORDS))


def conll(form="{word} {tag}", tags=IOB2, before=""):
    tags = [one.split() if isinstance(one, str) else one for one in tags]
    return "\n".join(
        before
        + "".join(
            form.format(n=n, word=word, tag=tag, sentence=sentence) + "\n"
            for n, (word, tag) in enumerate(zip(words, tags[sentence], strict=True), start=1)
        )
        for sentence, words in enumerate(WORDS)
    )


def lines(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def table(header, *columns):
    quoted = [['"{}"'.format(str(cell).replace('"', '""')) for cell in one] for one in columns]
    return "\n".join([header, *map(",".join, zip(*quoted, strict=True))]) + "\n"


def objects(*keys):
    return [[dict(zip(keys, span, strict=True)) for span in spans] for spans in SPANS]


@pytest.fixture
def load(tmp_path):
    def load(content, name="train.txt", **keys):
        if content is not None:
            (tmp_path / name).write_text(content, "utf-8")
        keys = {
            "_target_": "gacli.data.tagged_text.open_tagged_text",
            "validation_fraction": 0,
        } | keys
        return data.load(
            TaggedTextConfig(path=tmp_path / name, **keys), task=Tags("tagging"), seed=0
        )

    return load


def shown(found, split="train"):
    split, codec = getattr(found, split), codec_for(found.info)
    tokens, tags, _ = split.fetch(np.arange(split.size))
    return [
        codec.preview_trained(*row)[0][0] for row in zip(tokens.numpy(), tags.numpy(), strict=True)
    ]


FORMS = {
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN I-NP {tag}"),
    "iob1": conll(tags=["I-PER I-PER B-PER O O", "O I-LOC O"]),
    "ioe": conll(tags=["I-PER E-PER I-PER O O", "O I-LOC O"]),
    "bioes.tsv": conll("{word}\t{tag}\t", ["B-PER E-PER S-PER O O", "O S-LOC O"]),
    "bilou": conll(tags=["B_PER L_PER U_PER o o", "o U_LOC o"]).replace("\n", "\r\n"),
    "suffixes": conll(tags=["PER-B PER-I PER-B O O", "O LOC-B O"]),
    "comments.conll": conll("{word} _ _ {tag}", before="# id 7 domain=en\n"),
    "nested.tsv": conll("{n}\t{word}\t{tag}\tO", before="#\tsource\t[2009]\n"),
    "tags_first.bio": conll("{tag}\t{word}"),
    "header": "word tag\n" + conll(),
    "header.tsv": "Token\tPOS\tLabel\n" + conll("{word}\tNN\t{tag}"),
    "rows.csv": table(
        "Sentence #,Word,Tag",
        ["Sentence: 1", "", "", "", "", "Sentence: 2", "", ""],
        *([*first, *second] for first, second in (WORDS, IOB2)),
    ),
    "lists.jsonl": lines(tokens=WORDS, pos_tags=NUMBERS, ner_tags=IOB2),
    "python.csv": table("tokens,tags", WORDS, IOB2),
    "numpy.csv": table("tokens,tags", map(np.array, WORDS), map(np.array, IOB2)),
    "spaces.csv": table("sentence,labels", TEXTS, map(",".join, IOB2)),
    "doccano.jsonl": lines(text=TEXTS, label=SPANS),
    "relations.jsonl": lines(text=TEXTS, entities=objects("start_offset", "end_offset", "label")),
    "prodigy.jsonl": lines(
        text=[*TEXTS, "no"],
        tokens=[[{"text": "a"}]] * 3,
        spans=[*objects("start", "end", "label"), []],
        answer=["accept", "accept", "reject"],
    ),
    "spacy.json": json.dumps([[t, {"entities": s}] for t, s in zip(TEXTS, SPANS, strict=True)]),
    "spans.csv": table("text,spans", TEXTS, [list(map(tuple, spans)) for spans in SPANS]),
    "spaces_in_spans.jsonl": lines(text=TEXTS, spans=[SPANS[0] * 2, [[1, 9, ["LOC"]]]]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(load, name):
    found = load(FORMS[name], name)
    assert shown(found) == EXPECTED
    assert found.info.class_names == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    assert not found.warnings


def test_numbered_tags_take_their_names_from_parquet_or_the_config(load, tmp_path):
    feature = {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    columns = pyarrow.table({"tokens": WORDS, "ner_tags": NUMBERS}, metadata=metadata)
    pyarrow.parquet.write_table(columns, tmp_path / "train.parquet")
    (tmp_path / "dev").write_text(lines(tokens=[["Bo", "Li"]], ner_tags=[[-100, 2]]))
    found = load(None, "train.parquet", validation_path=tmp_path / "dev", validation_fraction=None)
    assert (shown(found), shown(found, "validation")) == (EXPECTED, ["Bo Li/I-PER"])
    assert shown(load(conll(tags=NUMBERS), tags=NAMES)) == EXPECTED


def test_conllu_gives_parts_of_speech(load):
    rows = ["1-2 del _ _ _", "1 de de ADP p", "2 el el DET _", "2.1 x x X x", "3 10_000 _ NUM n"]
    rows = [row.replace(" ", "\t").replace("0_", "0 ") + "\t_" * 5 for row in rows]
    content = "\n".join(["# sent_id = 1", "# text = del 10 000", *rows, ""])
    assert shown(load(content, "a.conllu")) == ["de/ADP el/DET 10 000/NUM"]
    assert shown(load(content, "a.conllu", label="xpos")) == ["de/p el 10 000/n"]


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("a PER\nb PER\nc O\nd O\ne O\n", {}, "a/B-PER b/I-PER c d e"),
        ("a\tX\ndata\tPOS\n", {}, "a/X data/POS"),
        ("# #\n5 CD\n", {}, "#/# 5/CD"),
        ("a B\nb I\nc O\n", {}, "a/B-ENTITY b/I-ENTITY c"),
        ("a S-X\nb O\n", {"scheme": "as_written"}, "a/S-X b"),
        ("a DT B-NP O\nb NN I-NP O\n", {"label": 2}, "a/B-NP b/I-NP"),
        ("a DT O\nb NN O\n", {"columns": ["w", "p", "n"], "label": "p"}, "a/DT b/NN"),
        (lines(text=["😀😀 Al Bo"], spans=[[[5, 7, "P"]]]), {}, "😀😀 Al/B-P Bo"),
        (lines(text=["😀😀 Al Bo"], spans=[[[3, 5, "P"]]]), {}, "😀😀 Al/B-P Bo"),
        (lines(text=["去北京了"], spans=[[[1, 3, "L"]]]), {}, "去北/B-L京/I-L了"),
        (lines(text=["5mg"], spans=[[[1, 3, "U"]]]), {"subwords": True}, "5m/B-Ug/I-U"),
        (
            lines(text=["New York"], spans=[[[4, 8, "A"], [0, 8, "B"]]]),
            {"overlaps": "longest"},
            "New/B-B York/I-B",
        ),
    ],
)
def test_other_tags_and_spans(load, content, keys, expected):
    assert shown(load(content, **keys)) == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (conll() + "New York B-LOC\n", "line 10: it has 3 columns, and most lines have 2"),
        (conll().replace("left O", "left 0"), "line 1, at the word 'left': the tag '0'"),
        (conll().replace("B-LOC", "B-per"), "'PER' and 'per' could be one class"),
        (conll(tags=NUMBERS), "at the word 'King': the tag is the number 2.*dataset.tags"),
        (conll("{word}"), "would both be column 0"),
        (conll("{word} O"), "marks no entity"),
        ("a b\tO O\nc d\tO B-X\n", "a sentence on each line, and no header"),
        (lines(tokens=WORDS, tags=IOB2[::-1]), "line 1: it has 5 words and 3 tags"),
        (lines(tokens=WORDS, y=IOB2), "Name the column with dataset.label"),
        (lines(text=["ab"], spans=[[[0, 3, "X"]]]), "from 0 to 3 holds no word"),
        (lines(text=["ab"], spans=[[[0, "X"]]]), "is not a span"),
        (lines(text=["a b"], spans=[[[0, 1, "X"], [0, 3, "Y"]]]), "overlap"),
        (lines(text=["Ada left"], spans=[[[0, 2, "X"]]]), "inside a word, such as 'Ad'"),
        (
            lines(text=["a b"], spans=[[{"start": 0, "end": 1, "type": "X", "text": "b"}]]),
            "says 'b'",
        ),
    ],
)
def test_a_bad_file_is_refused_by_place(load, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        load(content)
    assert "train.txt'" in str(refusal.value)


def test_a_span_inside_a_word_is_refused_unless_it_may_be_widened(load):
    content = lines(text=["Adas Bo"], spans=[[[0, 3, "P"], [5, 7, "P"]]])
    with pytest.raises(UserError, match=r"1 of 2 spans .* dataset\.cut_words=widen"):
        load(content)
    assert shown(load(content, cut_words="widen")) == ["Adas/B-P Bo/B-P"]


def test_documents_are_held_out_whole(load):
    content = "".join(f"-DOCSTART- O\n\nd{n} B-X\n\nd{n} B-X\na O\n\n" for n in range(20))
    found = load(content, validation_fraction=0.2)
    trained, held = (
        {one.split("/")[0] for one in shown(found, s)} for s in ("train", "validation")
    )
    assert len(held) == 4 and not trained & held


@pytest.mark.parametrize(
    ("name", "content", "has_words"),
    [
        ("a.txt", "\n\n".join(TEXTS), False),
        ("a.csv", table("id,text", [1, 2], TEXTS), False),
        ("a.txt", conll(), True),
        ("a.txt", conll("{word}"), True),
        ("a.jsonl", lines(tokens=WORDS), True),
        ("rows.csv", FORMS["rows.csv"], True),
    ],
)
def test_new_texts_need_not_have_the_training_form(load, tmp_path, name, content, has_words):
    codec = codec_for(load(conll()).info)
    (tmp_path / name).write_text(content, "utf-8")
    texts = codec.read_texts(tmp_path / name)
    assert [(one.text, one.words is not None) for one in texts] == [(t, has_words) for t in TEXTS]


def test_a_word_keeps_its_marks():
    text = "हिन्दी cafe\u0301 a_b (x2) \ud83d"
    found = [text[start:end] for start, end in find_words(text)]
    assert found == ["हिन्दी", "cafe\u0301", "a", "_", "b", "(", "x2", ")", "\ud83d"]


def test_each_word_is_in_one_window_with_its_context():
    random = np.random.default_rng(0)
    for size in random.integers(1, 40, 200):
        words = ["é" * n for n in random.geometric(0.3, random.integers(1, 30)) - 1]
        whole = tokenize(Text.of_words(words, name="", place=""), ByteTokenizer(), False)
        windows = cut_windows(0, whole._replace(tokens=np.arange(len(whole.tokens))), size)
        anchors = np.concatenate([window.tokens[window.anchors] for window in windows])
        assert anchors.tolist() == whole.anchors.tolist() and len(anchors) == len(words)
        for window in windows:
            first, last = window.tokens[window.anchors[[0, -1]]]
            assert len(window.tokens) <= size
            assert window.tokens[0] <= max(first - size // 8, 0)
            assert window.tokens[-1] >= min(last + size // 8, len(whole.tokens) - 1)

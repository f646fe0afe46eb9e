import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.chat.records import chat


def lines(*records):
    return "\n".join(map(json.dumps, records))


def test_a_chats_trained_tokens_are_marked_without_colour(gacli):
    Path("a.jsonl").write_text(lines(*[chat("[b]Hi\x1b", "Yo")] * 4))
    keys = ["dataset=chat", "dataset.path=a.jsonl", "dataset.template=chatml"]
    # This model cannot be built, which shows that none is.
    finished = gacli("preview", *keys, "-n", 2, "model=file", "model.path=absent.keras")
    assert finished.code == 0, finished.output
    assert "Training on 36 of 207 tokens (17%)" in finished.output
    assert "No example is cut" in finished.output
    assert finished.output.endswith(
        "--- Example 2 of 3: 12 trained tokens\n<|im_start|>user\n[b]Hi\\x1b<|im_end|>\n"
        "<|im_start|>assistant\n⟦Yo<|im_end|>⟧\n\n"
    )


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        (["dataset=text", "dataset.sequence_length=3"], "abcde", "⟦abc⟧\n\n--- Example 2 of 2"),
        (["dataset=text", "task=classification"], "hi\ty\nho\tn", "hi  (4 tokens)\ntarget: 1 (y)"),
        (
            ["dataset=csv", "dataset.label=y"],
            "size,city,y\n1,Oslo,a\n3,Rome,b\n,Rome,b",
            "input:  size=-1.000  city='Oslo'\ntarget: 0 (a)",
        ),
        (["dataset=pairs"], "anchor,positive\na,b\nc,d", "Example 1 of 2, input 2\ninput:  b"),
    ],
)
def test_other_datasets_are_shown_plainly(gacli, keys, text, expected):
    Path("data").write_text(text)
    finished = gacli("preview", *keys, "dataset.path=data", "dataset.validation_fraction=0")
    assert finished.code == 0 and expected in finished.output, finished.output


def test_images_are_shown_by_shape_and_range(gacli):
    assert "input:  float32 of shape (28, 28, 1), from 0 to 1, mean" in gacli("preview").output
    assert Image.open("outputs/preview.png").width == 8 * 168


def test_the_picture_has_each_image_above_its_augmented_form(gacli):
    images = np.zeros((12, 4, 4, 3), np.uint8)
    images[:, :, 0, 0] = 255
    np.savez("red.npz", x_train=images, y_train=np.arange(12) % 2)
    keys = ["dataset=arrays", "dataset.path=red.npz", "global_batch_size=5"]
    finished = gacli("preview", *keys, "dataset.augment.flip=true", "-n", 8, "-o", "a/b.png")
    assert finished.code == 0 and "a/b.png shows" in finished.output, finished.output
    picture = np.asarray(Image.open("a/b.png"))
    is_red = (picture == (255, 0, 0)).all(axis=-1)
    stored, augmented = ([is_red[y, x::168].tolist() for x in (20, 150)] for y in (80, 280))
    assert stored == [[True] * 8, [False] * 8]
    assert 0 < sum(augmented[0]) < 8 and augmented[1] == [not one for one in augmented[0]]
    captions = picture[170:190]
    assert (
        captions.min() < 100
        and len({captions[:, x : x + 168].tobytes() for x in range(0, 1344, 168)}) == 2
    )


def test_bad_input_exits_with_2(gacli):
    Path("a.jsonl").write_text(lines(chat("a", "b"), {"messages": [{"role": "x", "content": ""}]}))
    finished = gacli("preview", "dataset=chat", "dataset.path=a.jsonl", "dataset.template=plain")
    assert finished.code == 2 and "line 2: turn 1 of 'messages' has the unknown" in finished.output
    finished = gacli("preview", "dataset=text", "dataset.path=a.jsonl", "task.train_on=last")
    assert finished.code == 2
    assert finished.output == "error: task.train_on applies only to dataset=chat. Remove it.\n"

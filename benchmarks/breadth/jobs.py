"""The rows of the table. `{data}` is the inputs' folder, and `{out}` a place for the result.

`{run}` is the folder that a job's `before` commands filled, and `{copy}` a fresh copy of it.
"""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.breadth import files

DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


class Job(NamedTuple):
    work: str
    peer: str
    files: Callable
    counts: tuple[int, ...]
    """The small input's size and, if the work grows with it, the large one's."""
    ours: str
    theirs: str
    before: tuple[str, ...] = ()
    shares: str | None = None
    """Names the run, if several jobs use the same."""


def train(*keys, to="{out}", epochs=1):
    return " ".join([f"gacli train dataset.validation_fraction=0 {epochs=} run_dir={to}", *keys])


def start(*keys):
    """A run of one step, to predict with."""
    return train(*keys, "max_steps=1", to="{run}/run")


def hub(preset, dataset, path, batch):
    data = f"dataset={dataset} dataset.path={{data}}/{path} global_batch_size={batch}"
    return f"model=hub model.preset=hf://{preset} {data} accum_steps=auto"


def on_table(task, labels, ignored):
    keys = f"task={task} dataset.label={labels} dataset.ignore={ignored}"
    return f"dataset=table dataset.path={{data}}/data.csv {keys}"


def table_job(task, *columns):
    return Job(
        f"`train`: a table, `task={task}`",
        "pandas, Keras",
        files.table,
        (10_000, 1_000_000),
        train(on_table(task, *columns)),
        f"with_keras train_table {{data}}/data.csv {{out}} {task}",
    )


UNCUT = "dataset.sequence_length=512"
ARRAYS = "dataset=arrays dataset.path={data}/data.npz"
PRICES = ("price", "[sold,new]")
CLASSIFIER = hub(DISTILBERT, "text", "labelled.jsonl", 32) + f" task=classification {UNCUT}"
TAGGER = hub(DISTILBERT, "tagged_text", "tagged.jsonl", 32) + f" {UNCUT}"
PAIRS = hub(MINILM, "pairs", "pairs.jsonl", 128) + " dataset.sequence_length=256"
CHATS = hub(SMOLLM, "chat", "chats.jsonl", 16) + " lora.rank=16"
UNET = "dataset=image_masks dataset.path={data} model=unet"
VOLUMES = f"{UNET} dataset.patch_size=64 global_batch_size=2"
RESNET = hub("timm/resnet18.a1_in1k", "image_folder", "", 32)
TWIN = "with_keras describe_unet {run}/run/model.keras {run}/unet.npz"
CHAT_RUN = (start(CHATS), "gacli export {run}/run --format peft -o {run}/adapter")

JOBS = {
    "train-arrays": Job(
        "`train`: arrays, an MLP, 10 epochs",
        "Keras",
        files.arrays,
        (2_000, 200_000),
        train(ARRAYS, epochs=10),
        "with_keras train_arrays {data}/data.npz {out} 10",
    ),
    "python": Job(
        "`gacli.train`: the same",
        "Keras",
        files.arrays,
        (2_000, 200_000),
        "with_keras train_in_gacli {data}/data.npz {out} 10",
        "with_keras train_arrays {data}/data.npz {out} 10",
    ),
    "train-regression": table_job("regression", *PRICES),
    "train-labels": table_job("multi_label", "[sold,new]", "price"),
    "train-outputs": table_job("multi_output", "[price,sold]", "new"),
    "train-tfds": Job(
        "`train`: a tfds set of JPEGs, a tiny model",
        "tfds, Keras",
        files.tfds,
        (500, 10_000),
        train(
            "dataset=tfds dataset.path={data}/photographs/1.0.0 model.hidden=[8]",
            "dataset.input=image dataset.label=label",
        ),
        "with_keras train_tfds {data} {out}",
    ),
    "feed": Job(
        "`train`: augmented JPEGs of 1,600 × 1,200, a tiny model, 2 epochs",
        "`DataLoader`",
        files.camera_jpegs,
        (64, 1_200),
        train(
            "dataset=image_folder dataset.path={data} dataset.image_size=224 model.hidden=[]",
            "dataset.augment.flip=true dataset.augment.resized_crop=true global_batch_size=32",
            epochs=2,
        ),
        "images_in_torch feed {data} {out} 2",
    ),
    "train-resnet": Job(
        "`train`: timm's ResNet-18 at 224 pixels",
        "a PyTorch loop",
        files.jpegs,
        (32, 256),
        train(RESNET),
        "images_in_torch train_resnet {data} {out}",
    ),
    "train-masks": Job(
        "`train`: a U-Net on images of 128²",
        "MONAI",
        files.masks,
        (8, 256),
        train(UNET, "global_batch_size=8"),
        "images_in_torch train_masks {run}/unet.npz {data} {out}",
        (start(UNET), TWIN),
    ),
    "train-volumes": Job(
        "`train`: a U-Net on volumes, in patches of 64³",
        "MONAI",
        files.volumes,
        (1, 5),
        train(VOLUMES),
        "images_in_torch train_volumes {run}/unet.npz {data} {out}",
        (start(VOLUMES), TWIN),
        shares="volumes",
    ),
    "train-classifier": Job(
        "`train`: a DistilBERT classifier",
        "a PyTorch loop",
        files.texts,
        (32, 192),
        train(CLASSIFIER),
        f"text_in_torch train_classifier {DISTILBERT} {{data}}/labelled.jsonl {{out}}",
    ),
    "train-tagger": Job(
        "`train`: a DistilBERT tagger",
        "a PyTorch loop",
        files.texts,
        (32, 96),
        train(TAGGER),
        f"text_in_torch train_tagger {DISTILBERT} {{data}}/tagged.jsonl {{out}}",
    ),
    "train-pairs": Job(
        "`train`: MiniLM on pairs",
        "sentence-transformers",
        files.texts,
        (32, 384),
        train(PAIRS),
        f"text_in_torch train_pairs {MINILM} {{data}}/pairs.jsonl {{out}}",
    ),
    "train-corpus": Job(
        "`train`: DistilGPT2 on a packed corpus",
        "a PyTorch loop",
        files.texts,
        (16, 64),
        train(
            hub(DISTILGPT2, "text", "corpus.txt", 8),
            "task=language_model dataset.pack=true dataset.sequence_length=256",
        ),
        f"text_in_torch train_corpus {DISTILGPT2} {{data}}/corpus.txt {{out}}",
    ),
    "train-chats": Job(
        "`train`: LoRA on chats, SmolLM2",
        "TRL",
        files.texts,
        (4, 48),
        train(CHATS),
        f"text_in_torch train_in_trl SFT {SMOLLM} {{data}}/chats.jsonl {{out}}",
    ),
    "train-dpo": Job(
        "`train`: DPO with LoRA, SmolLM2",
        "TRL",
        files.texts,
        (2, 16),
        train(hub(SMOLLM, "preferences", "preferences.jsonl", 16), "lora.rank=16"),
        f"text_in_torch train_in_trl DPO {SMOLLM} {{data}}/preferences.jsonl {{out}}",
    ),
    "preview-chats": Job(
        "`preview`: read and tokenize chats",
        "`apply_chat_template`",
        files.texts,
        (100, 30_000),
        f"gacli preview {CHATS}",
        f"text_in_torch preview_chats {SMOLLM} {{data}}/chats.jsonl",
    ),
    "evaluate": Job(
        "`evaluate`: a DistilBERT classifier",
        "a PyTorch loop",
        files.texts,
        (32, 400),
        "gacli evaluate {run}/run dataset.path={data}/labelled.jsonl",
        f"text_in_torch evaluate_classifier {DISTILBERT} {{data}}/labelled.jsonl",
        (start(CLASSIFIER),),
    ),
    "predict-table": Job(
        "`predict`: a table",
        "pandas, Keras",
        files.table,
        (10_000, 1_000_000),
        "gacli predict {run}/run {data}/data.csv -o {out}.csv",
        "with_keras predict_table {run}/peer.keras {data}/data.csv {out}",
        (
            start(on_table("regression", *PRICES)),
            "with_keras train_table {data}/data.csv {run}/peer regression",
        ),
    ),
    "predict-images": Job(
        "`predict`: ResNet-18",
        "a PyTorch loop",
        files.jpegs,
        (32, 512),
        "gacli predict {run}/run {data} -o {out}.csv",
        "images_in_torch predict_images {data} {out}",
        (start(RESNET),),
    ),
    "predict-volumes": Job(
        "`predict`: masks of volumes",
        "MONAI",
        files.volumes,
        (1, 3),
        "gacli predict {run}/run {data}/images -o {out}",
        "images_in_torch predict_volumes {run}/unet.npz {data}/images {out}",
        (start(VOLUMES), TWIN),
        shares="volumes",
    ),
    "predict-vectors": Job(
        "`predict`: vectors of texts, MiniLM",
        "sentence-transformers",
        files.texts,
        (32, 3_000),
        "gacli predict {run}/run {data}/corpus.txt -o {out}.npy",
        f"text_in_torch predict_vectors {MINILM} {{data}}/corpus.txt {{out}}",
        (start(PAIRS),),
    ),
    "predict-entities": Job(
        "`predict`: entities, DistilBERT",
        "a `transformers` pipeline",
        files.texts,
        (32, 400),
        "gacli predict {run}/run {data}/corpus.txt -o {out}.jsonl",
        f"text_in_torch predict_entities {DISTILBERT} {{data}}/corpus.txt {{out}}",
        (start(TAGGER),),
    ),
    "predict-replies": Job(
        "`predict`: replies of 48 tokens, SmolLM2",
        "`generate`, batched",
        files.texts,
        (1, 32),
        "gacli predict {run}/run {data}/prompts.jsonl --max-tokens 48 -o {out}.csv",
        f"text_in_torch predict_replies {SMOLLM} {{data}}/prompts.jsonl {{out}}",
        CHAT_RUN,
        shares="chats",
    ),
    "export": Job(
        "`export --format hf`: SmolLM2 with an adapter",
        "PEFT",
        files.texts,
        (1,),
        "gacli export {run}/run --format hf -o {out}",
        f"text_in_torch merge {SMOLLM} {{run}}/adapter {{out}}",
        CHAT_RUN,
        shares="chats",
    ),
    "resume": Job(
        "`resume`: the MLP, to more epochs",
        "Keras",
        files.arrays,
        (2_000,),
        "gacli resume {copy}/run epochs=11",
        "with_keras resume {run}/peer.keras {data}/data.npz {out} 10",
        (train(ARRAYS, to="{run}/run"), "with_keras train_arrays {data}/data.npz {run}/peer 1"),
    ),
}

"""`gacli preview [OVERRIDES]`: the first examples, as the model gets them."""

from pathlib import Path

from rich.text import Text

from gacli.cli.arguments import add_trust_flag, parser
from gacli.cli.train import compose_given
from gacli.config.compose import add_config_arguments
from gacli.config.schema.augment import AugmentConfig
from gacli.errors import UserError
from gacli.launch.display import Screen, describe
from gacli.launch.process.parent import call_in_child
from gacli.runs.predictions import creating
from gacli.safe_text import escape_controls

PRINTED, PICTURED, MOST_PICTURED = 3, 16, 256
PICTURE = Path("outputs/preview.png")


def run(arguments: list[str]) -> int:
    command = parser("preview")
    counts = f"how many to show ({PRINTED} as text, {PICTURED} in the picture)"
    command.add_argument("-n", "--examples", type=int, help=counts)
    command.add_argument("-o", "--output", type=Path, help=f"the picture of images ({PICTURE})")
    add_config_arguments(command)
    add_trust_flag(command)
    options = command.parse_intermixed_args(arguments)
    if options.examples is not None and options.examples < 1:
        raise UserError(f"--examples is {options.examples}. Give a number of at least 1.")
    if options.output and options.output.suffix.lower() != ".png":
        raise UserError(
            f"--output is '{options.output}', but the picture is a PNG. End it in .png."
        )
    config = compose_given(options)
    config.dataset.check_files()

    printed, pictured = (
        options.examples or PRINTED,
        min(options.examples or PICTURED, MOST_PICTURED),
    )
    notices, examples, picture = call_in_child(
        "gacli.inference.preview:preview", config, printed, pictured
    )
    if options.output and not picture:
        raise UserError("--output names a picture, but these inputs are not images. Drop it.")
    screen = Screen()
    opening, closing = ("⟦", "⟧") if screen.encoding.startswith("utf") else ("[[", "]]")
    for notice in notices:
        screen.say(describe(notice), "yellow" if notice.warning else None)
    if any(is_trained for _, pieces in examples for _, is_trained in pieces):
        screen.say(f"The tokens that are trained on stand between {opening} and {closing}.")
    for heading, pieces in examples:
        screen.say(f"\n--- {heading}", "bold")
        text = Text()
        for piece, is_trained in pieces:
            visible = escape_controls(piece)
            if is_trained:
                text.append(f"{opening}{visible}{closing}", "green")
            else:
                text.append(visible)
        screen.print(text)
    if picture:
        path = (options.output or PICTURE).expanduser()
        with creating(path) as scratch:
            scratch.write_bytes(picture)
        screen.say(f"\n{path} shows up to {pictured} images from the run's first steps.")
        if config.dataset.augment != AugmentConfig():
            screen.say("Each stands as it is stored, and below that as it is augmented.")
    return 0

"""`gacli verify`: check the promise on the user's own recipe."""

from gacli.cli.arguments import add_trust_flag, parser
from gacli.cli.train import compose_given
from gacli.config.compose import add_config_arguments


def run(arguments: list[str]) -> int:
    options = parser("verify")
    add_config_arguments(options)
    add_trust_flag(options)
    config = compose_given(options.parse_intermixed_args(arguments))
    config.check_files()

    from gacli.launch.display import Screen
    from gacli.launch.signals import stop_on_signals
    from gacli.verify.compare import verify

    say = Screen().say
    if config.run_dir:
        say(f"verify keeps no run, so nothing is written to {config.run_dir}.")
    with stop_on_signals() as stop:
        return 0 if verify(config, say, stop) else 1

from collections.abc import Sequence

from treadle.flowaudio.commands import app, evaluate, export, extract, generate, reconstruct, train
from treadle.trainloop.cli import CommandParser, run_command


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="flowaudio",
        description="Make sound for videos and prompts, and train the models that do it.",
        distribution="treadle-flowaudio",
        example="flowaudio train foley run_dir=runs/first\n"
        'flowaudio generate --video clip.mp4 --prompt "a snare drum" -o out.mp4 --model runs/first',
    )
    commands = parser.add_commands()
    for module in (generate, app, extract, train, evaluate, reconstruct, export):
        module.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    return run_command(build_parser(), argv)

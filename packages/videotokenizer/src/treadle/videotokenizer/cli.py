from collections.abc import Sequence

from treadle.trainloop.cli import CommandParser, run_command
from treadle.videotokenizer.commands import coding, evaluate, export, train


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="videotokenizer",
        description="Turn video and images into tokens and back, and train the models that do it.",
        distribution="treadle-videotokenizer",
        example="videotokenizer train run_dir=runs/first steps=200\n"
        "videotokenizer reconstruct clip.mp4 -o compared.mp4 --side-by-side --model runs/first",
    )
    commands = parser.add_commands()
    for add in (coding.add_commands, train.add_command, evaluate.add_command, export.add_command):
        add(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    return run_command(build_parser(), argv)

import shlex
from typing import Any

from treadle.trainloop.cli import add_train_command
from treadle.videotokenizer import training
from treadle.videotokenizer.commands.shared import Commands, print_skipped, print_table


def add_command(commands: Commands) -> None:
    add_train_command(
        commands,
        training,
        details="ready configs: laptop (the default), laptop-tuned, laptop-discrete,\n"
        "  laptop-image, laptop-image-discrete, scratch, finetune\n"
        "main keys: data (a folder, glob, list file, file or tar shards; by default the samples), val_data, run_dir,\n"
        "  steps, global_batch, init_from, freeze, workers, precision, strategy, debug",
        example="videotokenizer train run_dir=runs/samples steps=200\n"
        "videotokenizer train finetune init_from=CV8x8x8-720p data=videos run_dir=runs/tuned",
        report=_report,
    )


def _report(config: "training.TrainConfig", summary: dict[str, Any]) -> None:
    if summary["after"]:
        _print_scores(config, summary)
    else:
        print(f"The run is at step {summary['step']}, and has no validation scores. To score it on other files:")
        print(f"  videotokenizer evaluate FILES --model {shlex.quote(config.run_dir)}")
    print_skipped(summary["skipped"])


def _print_scores(config: "training.TrainConfig", summary: dict[str, Any]) -> None:
    before = summary["before"] or {"files": {}}
    rows = {name: (before["files"].get(name), after) for name, after in summary["after"]["files"].items()}
    rows["mean"] = (before.get("psnr"), summary["after"]["psnr"])
    print(f"PSNR in dB on frames kept out of training, before and after {summary['step']} steps:")
    print_table(("", "before", "after"), rows, digits=2)
    if summary["before"] and config.init == "linear" and not config.init_from:
        print("Before is the linear start, which is fitted to a few training clips.")

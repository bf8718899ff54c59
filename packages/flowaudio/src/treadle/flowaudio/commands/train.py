from typing import Any

from treadle.flowaudio import training
from treadle.flowaudio.commands.options import Subcommands
from treadle.flowaudio.wording import counted
from treadle.trainloop.cli import add_train_command


def add_command(commands: Subcommands) -> None:
    add_train_command(
        commands,
        training,
        details="ready configs: foley (start here), laptop (the defaults), finetune, small_16k, small_44k,\n"
        "  medium_44k, large_44k, large_44k_v2\n"
        "main keys: data (a store or a media folder; by default the samples), val_data, run_dir, steps,\n"
        "  global_batch, init_from, freeze, workers, precision, strategy, debug",
        example="flowaudio train foley run_dir=runs/samples\n"
        "flowaudio train finetune init_from=large_44k_v2 data=media run_dir=runs/tuned",
        report=_report,
    )


def _report(config: "training.TrainConfig", summary: dict[str, Any]) -> None:
    from treadle.flowaudio.data.groups import SkippedInput
    from treadle.flowaudio.data.store import by_reason
    from treadle.videotokenizer.video import note_lines

    steps = counted(summary["step"], "step")
    if summary["after"] is None:
        print(f"Trained for {steps}, without validation")
    else:
        after = summary["after"]
        losses = (summary["before"]["loss"], after["raw_loss"], after["loss"])
        before, raw, averaged = ("not finite" if loss is None else f"{loss:.4f}" for loss in losses)
        print(f"Validation loss: {before} before, {raw} after {steps} ({averaged} with averaged weights)")
    for line in note_lines(by_reason(SkippedInput(**skip) for skip in summary["skipped"])):
        print(line)

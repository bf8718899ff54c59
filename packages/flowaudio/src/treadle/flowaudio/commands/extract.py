import argparse
import logging
from functools import partial

from treadle.flowaudio.commands.options import Subcommands, add_frame_batch, add_precision, dtype_of
from treadle.flowaudio.model_config import has_weights
from treadle.flowaudio.wording import counted
from treadle.trainloop.cli import count_argument, path_argument

log = logging.getLogger(__name__)
_EXAMPLE = """\
flowaudio extract my_media -o my_store --captions captions.csv
flowaudio extract 'my_set/*.tar' -o my_store
flowaudio extract my_media -o my_store --model large_44k_v2
flowaudio extract my_media -o my_store --config model.text.kind=hub model.text.source=google-t5/t5-small"""


def add_command(commands: Subcommands) -> None:
    summary = "cut videos and sounds into clips, and store their features"
    parser = commands.add_parser("extract", help=summary, example=_EXAMPLE)
    parser.set_defaults(handler=_extract)
    add, add_path = parser.add_argument, partial(parser.add_argument, type=path_argument)
    add("media", metavar="MEDIA", help="a media folder, or tar shards: a file, folder, glob, brace pattern or URL")
    add_path(
        "-o",
        "--output",
        required=True,
        metavar="STORE",
        help="the store's folder; an existing store is resumed or updated",
    )
    add_path("--captions", metavar="FILE", help="a caption table: CSV, TSV or JSON (default: the media's own captions)")
    add("--model", metavar="M", help="use this model's codec, encoders and clip length (default: the laptop model's)")
    add(
        "--config",
        nargs="+",
        default=[],
        metavar="ARG",
        help="set the codec, encoders and clip length as for train: ready configs, YAML files and key=value",
    )
    add("--max-clips", type=count_argument, metavar="N", help="take only the first N clips of each file")
    add("--no-normalize", action="store_true", help="keep each file's level, as for a validation or test set")
    add("--workers", type=count_argument, metavar="N", help="files decoded at once (default: one a core, 8 at most)")
    add("--batch-size", type=count_argument, metavar="N", help="clips encoded at once (default: 8, but 1 on a CPU)")
    add_frame_batch(parser)
    add_precision(parser)
    add("--device", help="where to compute: auto (the default), cpu, cuda, cuda:N or mps")
    parser.set_defaults(frame_batch=None)  # An option that is not given leaves the config's key as it is.


def _extract(args: argparse.Namespace) -> None:
    from treadle.flowaudio.training.config import TrainConfig
    from treadle.flowaudio.training.unused_keys import unused_keys, without_shards

    keys = {"init_from": args.model, "captions": args.captions, "device": args.device, "frame_batch": args.frame_batch}
    config = TrainConfig.from_arguments(*args.config, *(f"{key}={value}" for key, value in keys.items() if value))

    from treadle.flowaudio.data.decoding import ExtractSettings
    from treadle.flowaudio.data.encoding import Batching
    from treadle.flowaudio.data.extract import GONE, Extraction
    from treadle.flowaudio.data.shards import list_source
    from treadle.flowaudio.data.store import by_reason, open_store
    from treadle.flowaudio.parts.frozen_parts import FrozenParts
    from treadle.trainloop import Ranks
    from treadle.videotokenizer.video import note_lines

    ranks = Ranks(config.device)
    media = list_source(args.media, path_argument(config.captions) if config.captions else None, config.shards, ranks)
    settings = ExtractSettings(config.model.duration_s, normalize=not args.no_normalize, max_clips=args.max_clips)
    if args.precision != "fp32" and not has_weights(config.model):
        log.warning("--precision does nothing, as the codec and the encoders have no weights.")
        args.precision = "fp32"
    parts = FrozenParts.from_config(config.model, device=ranks.device, dtype=dtype_of(args))
    if ranks.is_main:
        for key, line in unused_keys(config, without_shards(media.files)).items():
            if key.startswith(("model.", "shards.")):  # The other keys are there for train.
                log.warning("%s", line)
    batching = Batching(config.frame_batch, args.batch_size, args.workers)
    gone = Extraction(media, parts, settings, ranks, batching).into_store(args.output)
    if not ranks.is_main:
        return
    store = open_store(args.output)
    videos, skipped = sum(item.has_video for item in store.items), by_reason(store.skipped)
    for line in note_lines(skipped):
        log.warning("%s", line)
    if args.frame_batch and not videos:
        log.warning("--frame-batch does nothing, as there is no video.")
    print(f"{args.output}: {counted(len(store.items), 'clip')} ({videos} with video), {len(store.skipped)} skipped")
    for line in note_lines({**skipped, **media.notes, GONE: gone}):
        print(f"  {line}")

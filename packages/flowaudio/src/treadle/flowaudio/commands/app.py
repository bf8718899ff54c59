import argparse
import importlib.util
import ipaddress
import logging
import math
import os
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from treadle.flowaudio.commands.options import Subcommands, add_fast, add_model_options, load_model
from treadle.trainloop.cli import count_argument

log = logging.getLogger(__name__)
_EXAMPLE = """\
flowaudio app --model runs/mine
flowaudio app --model large_44k_v2 --fast --port 8000"""


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("app", help="try a model on a web page", example=_EXAMPLE)
    parser.set_defaults(handler=_serve)
    add_fast(add_model_options(parser))
    add = parser.add_argument_group("page").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add(
        "--port", type=count_argument, metavar="N", help="the port to listen on (default: the first free one from 7860)"
    )
    add(
        "--max-upload-mb",
        type=count_argument,
        default=200,
        metavar="N",
        help="the largest upload, in MB (default: %(default)s)",
    )
    add(
        "--max-duration",
        type=float,
        default=60,
        metavar="S",
        help="the longest sound, in seconds (default: %(default)s)",
    )


def _serve(args: argparse.Namespace) -> None:
    if not 0 < args.max_duration < math.inf:
        raise ValueError(f"--max-duration must be over 0 s, not {args.max_duration:g}.")
    if (args.port or 0) > 65_535:
        raise ValueError(f"--port must be 65535 at most, not {args.port}.")
    if importlib.util.find_spec("gradio") is None:
        raise ImportError("The page needs Gradio. Install treadle-flowaudio with its extra [app].")
    model = load_model(args)
    model.parts.codec.preload()
    with TemporaryDirectory(prefix="flowaudio-") as scratch:
        # Gradio reads these as it is imported. Its usual folder is shared by all users, and is never emptied.
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(Path(scratch, "served")))
        from treadle.flowaudio.app import App

        (results := Path(scratch, "results")).mkdir()
        app = App(model, results, args.max_upload_mb, args.max_duration, args.fast)
        page, address = app.launch(args.host, args.port)
        try:
            if not _is_loopback(args.host):
                log.warning("The page has no login: anyone who can reach %s can use the model.", args.host)
            print(address, flush=True)
            log.info("Open that address in a browser. Ctrl-C stops the page.")
            threading.Event().wait()
        finally:
            page.close(verbose=False)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"

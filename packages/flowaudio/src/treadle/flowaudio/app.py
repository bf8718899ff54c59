"""A web page on which to try a model. It needs the extra `app`, which is Gradio."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import av
import gradio as gr

from treadle.flowaudio.generation.request import MAX_SEED
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.sound.soundtrack import save_video
from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.video import Video, VideoWriter, probe

log = logging.getLogger(__name__)
_MAX_VARIATIONS = 4
_MAX_PROMPT_LETTERS = 1000
_KEPT_S = 3600  # How long uploads and results stay on disk.


@dataclass
class App:
    """The page, and what its button does.

    Attributes:
        folder: Where results are written. The page serves each from a copy in Gradio's own folder.
    """

    model: FlowAudio
    folder: Path
    max_upload_mb: int
    max_duration_s: float
    fast: bool = False

    def launch(self, host: str, port: int | None) -> tuple[gr.Blocks, str]:
        """Serve the page from a thread, and return it and its address. No port takes the first free one from 7860."""
        page = self._page()
        _, address, _ = page.launch(
            server_name=host,
            server_port=port,
            max_file_size=self.max_upload_mb * 1_000_000,
            prevent_thread_lock=True,
            quiet=True,
            # The rest keeps the page to this machine, whatever Gradio's environment variables say.
            share=False,
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            footer_links=[],
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        )
        return page, address

    def _page(self) -> gr.Blocks:
        with gr.Blocks(title="flowaudio", analytics_enabled=False, delete_cache=(_KEPT_S, _KEPT_S)) as page:
            gr.Markdown("# Sound for a video or a prompt")
            with gr.Row():
                with gr.Column():
                    inputs = self._inputs()
                    button = gr.Button("Generate", variant="primary")
                with gr.Column():
                    status = gr.Textbox("Upload a video, type a prompt, or both.", label="Status", interactive=False)
                    videos = [gr.Video(visible=False, interactive=False, height=240) for _ in range(_MAX_VARIATIONS)]
                    sounds = [
                        gr.Audio(visible=False, interactive=False, buttons=["download"]) for _ in range(_MAX_VARIATIONS)
                    ]
                    files = gr.File(label="Download", file_count="multiple", visible=False, interactive=False)
            button.click(self._on_click, inputs, [status, files, *videos, *sounds], show_progress_on=status)
        blocks: gr.Blocks = page.queue(max_size=16)
        return blocks

    def _inputs(self) -> list[Any]:
        limits = f"at most {self.max_upload_mb} MB and {self.max_duration_s:g} s"
        guidance = self.model.parts.codec.default_guidance
        # Not gr.Video, which needs the ffmpeg command for files that a browser cannot play.
        video = gr.File(label=f"Video or picture ({limits})", height=170)
        prompt = gr.Textbox(label="Prompt", max_length=_MAX_PROMPT_LETTERS)
        negative = gr.Textbox(label="Negative prompt", max_length=_MAX_PROMPT_LETTERS)
        with gr.Row():
            duration = gr.Number(0, label="Seconds", info="0 is the video's length, or the model's own.")
            seed = gr.Number(0, label="Seed", info="Each variation takes the next one.", precision=0)
        return [
            *(video, prompt, negative, duration, seed),
            gr.Slider(1, 10, guidance, step=0.1, label="Guidance"),
            gr.Slider(1, _MAX_VARIATIONS, 1, step=1, label="Variations"),
        ]

    def _on_click(
        self,
        upload: str | None,
        prompt: str | None,
        negative: str | None,
        duration_s: float | None,
        seed: int | None,
        guidance: float,
        variations: int,
        progress: gr.Progress = gr.Progress(),  # noqa: B008  This default is how Gradio is asked for a bar.
    ) -> list[Any]:
        """Return the new state of the status, the downloads, the video players and the sound players."""
        progress(0, "Reading")
        seeds = range(seed or 0, (seed or 0) + int(variations))
        options = {"prompt": prompt or "", "negative_prompt": negative or "", "duration_s": duration_s or None}
        try:
            video = self._checked_video(upload, seeds, options)
            sounds = self.model.variations(
                seeds,
                video=video,
                guidance=guidance,
                fast=self.fast,
                progress=lambda share: progress(share, "Generating"),
                **options,
            )
            folder = self._empty_folder()
            files = [folder / f"seed{each}.wav" for each in seeds]
            for sound, file in zip(sounds, files, strict=True):
                sound.save(file)
            if video is not None:
                playable = _playable(video, sounds[0].duration_s, folder / "picture.mp4")
                for sound, file in zip(sounds, files, strict=True):
                    save_video(playable, sound, file.with_suffix(".mp4"))
        except Exception as error:
            if not (isinstance(error, ValueError | OSError) or is_out_of_memory(error)):
                raise
            message = str(error).replace(upload, Path(upload).name) if upload else str(error)
            log.warning("%s", message)
            return _shown(f"Nothing was made. {message}", [], with_video=False)
        return _shown(f"Made {len(files)} × {sounds[0].duration_s:.1f} s.", files, with_video=video is not None)

    def _checked_video(self, upload: str | None, seeds: range, options: dict[str, Any]) -> Video | None:
        """Refuse a request that is empty or past the page's limits, and return its video if it has one."""
        if not (upload or options["prompt"].strip()):
            raise ValueError("Upload a video, type a prompt, or both.")
        if not 0 <= seeds[0] <= seeds[-1] <= MAX_SEED:
            raise ValueError(f"The seeds must be from 0 to {MAX_SEED}.")
        if max(len(options["prompt"]), len(options["negative_prompt"])) > _MAX_PROMPT_LETTERS:
            raise ValueError(f"A prompt may have {_MAX_PROMPT_LETTERS} letters at most.")
        video = probe(upload) if upload else None
        if (length_s := options["duration_s"] or (video.duration_s if video else 0)) > self.max_duration_s:
            raise ValueError(
                f"That is {length_s:g} s, and this page makes {self.max_duration_s:g} s at most. Set Seconds to less."
            )
        return video

    def _empty_folder(self) -> Path:
        """Return a new folder for results. Requests run one at a time, so the last one's have been copied by now."""
        for old in self.folder.iterdir():
            shutil.rmtree(old)
        return Path(mkdtemp(dir=self.folder))


def _shown(status: str, sounds: list[Path], *, with_video: bool) -> list[Any]:
    videos = [file.with_suffix(".mp4") for file in sounds] if with_video else []

    def players(files: list[Path]) -> list[Any]:
        used = [gr.update(value=file, label=file.stem.replace("seed", "Seed "), visible=True) for file in files]
        return used + [gr.update(value=None, visible=False)] * (_MAX_VARIATIONS - len(files))

    downloads = gr.update(value=[str(file) for file in (*videos, *sounds)] or None, visible=bool(sounds))
    return [status, downloads, *players(videos), *players([] if with_video else sounds)]


def _playable(video: Video, duration_s: float, path: Path) -> Video:
    """Return the video if browsers can play its picture, and otherwise its first `duration_s` as H.264 at `path`."""
    if video.frames == 1:  # `save_video` encodes a still.
        return video
    with av.open(str(video.path), options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container:
        formats = {(stream.codec_context.name, stream.codec_context.pix_fmt) for stream in container.streams.video}
    if formats == {("h264", "yuv420p")}:
        return video
    height, width = (max(2, side // 2 * 2) for side in video.scaled(min(video.height, video.width, 720)))
    with VideoWriter(path, rate=25) as writer:
        for _, picture in video.sample([(25, (height, width))], duration_s=max(duration_s, 0.08)):
            writer.write(picture[None])
    return probe(path)

"""How abruptly a trained model's long sound changes where windows meet, against everywhere else.

Windows that do not continue one another (an overlap of 0) are the control. The model is that of
flowaudio_real.py, whose cartoons have sound throughout; points in silence would say nothing, and are left out.
"""

import torch
from flowaudio_real import trained_run

from treadle.flowaudio import FlowAudio
from treadle.flowaudio.generation.windows import plan_windows
from treadle.videotokenizer.video import probe

DURATION_S = 8
SILENCE_DB = -60


def main():
    media, run = trained_run()
    model = FlowAudio.from_pretrained(run)
    videos = [path for path in sorted(media.glob("*.mkv")) if probe(path).duration_s >= DURATION_S]
    codec = model.parts.codec
    length, total = codec.latent_count(model.config.duration_s), codec.latent_count(DURATION_S)
    print(f"{len(videos)} cartoons of {DURATION_S} s. From the 32 ms before a point to the 32 ms after it:")
    for overlap in (length // 4 + 1, 0):
        overlap_s = overlap * codec.samples_per_latent / codec.sample_rate
        sounds = [
            model.generate(video, seed=seed, duration_s=DURATION_S, overlap_s=overlap_s, steps=12, solver="multistep")
            for seed, video in enumerate(videos)
        ]
        blocks = torch.stack([sound.samples for sound in sounds]).unflatten(1, (total, -1))
        level_db = 10 * blocks.square().mean(2).clamp(min=1e-7).log10()
        change_db, heard = level_db.diff(dim=1).abs(), torch.maximum(level_db[:, :-1], level_db[:, 1:]) > SILENCE_DB
        # The largest step between two samples within 1 ms of the point, against the largest in those 64 ms.
        steps = torch.cat([blocks[:, :-1], blocks[:, 1:]], dim=2).diff(dim=2).abs()
        middle = codec.samples_per_latent
        click = steps[:, :, middle - 16 : middle + 16].amax(2) / steps.amax(2)
        joins = torch.zeros(total - 1, dtype=torch.bool)
        joins[
            [window.new_start - 1 for window in plan_windows(total, range(total), length=length, overlap=overlap)[1:]]
        ] = True
        # The quarter of a second in which a window lets go of the last one: a jump must not merely move there.
        before = torch.stack([joins.roll(-shift) for shift in range(1, 9)]).any(0)
        for name, columns in (("at joins", joins), ("before", before), ("elsewhere", ~joins & ~before)):
            points = heard & columns
            print(
                f"overlap {overlap_s:.2f} s, {name:9}: level changes {change_db[points].mean():.2f} dB, "
                f"relative step {click[points].mean():.2f} ({points.sum()} points)"
            )


if __name__ == "__main__":
    main()

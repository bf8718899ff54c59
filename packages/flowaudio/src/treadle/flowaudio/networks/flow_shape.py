"""The sizes of a flow network. Imports no torch, so that configs can be checked without it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkShape:
    """The sizes of a `FlowNetwork`. `FlowAudio` works them out from a `ModelConfig`, so only a bare network needs one.

    Args:
        version: Which of MMAudio's two architectures, 1 or 2.
        sample_rate: The codec's rate in Hz. `forward` uses it only to count the tokens that stand for an absent video.
        latent_dim: The number of channels of a latent.
        width: The transformer's hidden size.
        heads: The number of attention heads.
        joint_blocks: The number of blocks that attend over the sound, the video and the text together.
        fused_blocks: The number of blocks after the joint ones, which attend over the sound alone.
        clip_dim: The width of the tokens that say what the video shows.
        sync_dim: The width of the tokens that say when things happen.
        text_dim: The width of the text tokens.
        text_len: The number of tokens of a text.
        predicts: What the last layer outputs, `"velocity"` or `"data"`. The network returns a velocity either way.
    """

    version: int
    sample_rate: int
    latent_dim: int
    width: int
    heads: int
    joint_blocks: int
    fused_blocks: int
    clip_dim: int = 1024
    sync_dim: int = 768
    text_dim: int = 1024
    text_len: int = 77
    predicts: str = "velocity"

    def __post_init__(self) -> None:
        check_predicts(self.predicts)
        for name, size in vars(self).items():
            if name != "predicts" and not (low := 0 if name == "fused_blocks" else 1) <= size < 2**31:
                raise ValueError(f"A network's {name} must be at least {low} and under 2**31, not {size}.")


def check_predicts(predicts: str) -> None:
    if predicts not in ("velocity", "data"):
        raise ValueError(f"The model predicts velocity or data, not {predicts!r}.")

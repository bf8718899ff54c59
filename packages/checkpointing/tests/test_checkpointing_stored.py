"""What version 0.2.0 stored. These samples must never be made again: users have such folders."""

import shutil
from pathlib import Path

import torch
from torch import nn

from treadle.checkpointing import Checkpointer, ModelCard, read_model_card, read_model_weights, save_model_folder

STORED = Path(__file__).parent / "stored"
WEIGHTS = {"weight": torch.tensor([[1.0, -2.0], [0.5, 4.0]])}
CARD = ModelCard(
    about="A sample.",
    tags=("example",),
    base_model="example/base",
    license="apache-2.0",
    history=("Trained for 7 steps.",),
).with_scores({"loss": 0.25}, WEIGHTS)


def test_a_stored_card_is_read_from_a_model_folder_and_from_card_json():
    assert read_model_card(STORED / "model-card-v1", kind="example") == CARD
    assert read_model_card(STORED / "card-v1", kind="example") == CARD


def test_a_stored_readme_counts_as_unedited_and_the_scores_stay_with_their_weights(tmp_path):
    folder = shutil.copytree(STORED / "model-card-v1", tmp_path / "model")
    assert ModelCard.is_unedited(folder / "README.md")
    card, weights = read_model_card(folder, kind="example"), read_model_weights(folder, kind="example")
    save_model_folder(folder, kind="example", config={}, weights=weights, card=card)
    assert read_model_card(folder, kind="example").scores == {"loss": 0.25}


def test_stored_notes_match_moments_by_name_and_bring_back_a_resized_buffer(tmp_path):
    """The sample's optimizer had `[weight, bias]`, and its buffer grew from no values to three."""
    model = nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(0))
    optimizer = torch.optim.SGD([model.bias, model.weight], 0.1, momentum=0.9)
    with Checkpointer(shutil.copytree(STORED / "checkpoint-notes-v1", tmp_path / "checkpoints")) as checkpoints:
        assert checkpoints.load({"model": model, "optimizer": optimizer}) == 7
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2.0]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [3.0]
    assert model.seen.tolist() == [0.0, 1.0, 2.0]

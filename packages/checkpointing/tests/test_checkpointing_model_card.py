"""Model cards, as the hub's own client reads them."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch

from treadle.checkpointing import ModelCard, read_model_card, read_model_config, save_model_folder

WEIGHTS = {"weight": torch.ones(2, 2), "count": torch.tensor(3), "half": torch.ones(1).bfloat16()}
CARD = ModelCard("# Mine", ("demo",), "lab/base", "other", "lab-licence", "https://example.org/l", ("First.",))


def save(folder, card, weights=WEIGHTS):
    save_model_folder(folder, kind="example", config={"width": 2}, weights=weights, card=card)
    return huggingface_hub.ModelCard.load(folder / "README.md")


def test_a_card_is_written_for_the_hub_and_read_back(tmp_path):
    card = CARD.with_scores({"psnr": 31.25, "lpips": float("nan"), "files": {}}, WEIGHTS)
    written = save(tmp_path / "model", card)
    assert (written.data.base_model, written.data.license, written.data.tags) == ("lab/base", "other", ["demo"])
    assert (written.data.license_name, written.data.license_link) == ("lab-licence", "https://example.org/l")
    assert "| psnr | 31.25 |" in written.text and "lpips" not in written.text
    assert read_model_card(tmp_path / "model", kind="example") == card
    assert read_model_config(tmp_path / "model", kind="example") == {"width": 2}


def test_scores_stay_only_with_their_weights(tmp_path):
    card = CARD.with_scores({"psnr": 31.25}, WEIGHTS)
    assert "psnr" in save(tmp_path, card).text
    assert "psnr" not in save(tmp_path, card, WEIGHTS | {"weight": torch.eye(2)}).text
    assert not card.after("Second.").scores


def test_a_stage_counts_again_unless_it_is_resumed():
    assert CARD.after("First.").history == ("First.", "First.")
    assert CARD.after("First.", resumed=True).after("Next.", resumed=True).history == ("First.", "Next.")


def test_a_file_s_name_stays_text(tmp_path):
    card = ModelCard.of_unknown_weights(Path("/private/folder/![a](b)<script>\n# x\udcff.pt"))
    text = save(tmp_path, card).text
    assert r"Loaded from !\[a\](b)\<script\> # x" in text and "private" not in text


@pytest.mark.parametrize("edit", [lambda text: b"Mine", lambda text: text + b"More", lambda text: b"New\n" + text])
def test_an_edited_card_is_never_replaced(tmp_path, edit):
    save(tmp_path, CARD)
    (tmp_path / "README.md").write_bytes(edited := edit((tmp_path / "README.md").read_bytes()))
    with pytest.warns(UserWarning, match="is your own"):
        save_model_folder(tmp_path, kind="example", config={}, weights=WEIGHTS, card=CARD.after("Second."))
    assert (tmp_path / "README.md").read_bytes() == edited


def test_a_card_goes_into_any_folder_whose_path_is_text(tmp_path):
    CARD.write_json(str(tmp_path))
    CARD.write_readme(str(tmp_path))
    assert read_model_card(str(tmp_path), kind="example") == CARD
    assert ModelCard.is_unedited(f"{tmp_path}/README.md")


def test_a_folder_without_a_card_claims_no_licence_and_a_damaged_one_is_named(tmp_path):
    save_model_folder(tmp_path / "old", kind="example", config={}, weights=WEIGHTS)
    assert not (tmp_path / "old/README.md").exists()
    assert "Loaded from old, whose origin" in read_model_card(tmp_path / "old", kind="example").history[0]
    (tmp_path / "card.json").write_text(json.dumps({"scores": {"psnr": "high"}}))
    with pytest.raises(ValueError, match=r"card\.json is damaged"):
        read_model_card(tmp_path, kind="example")

import subprocess
import sys

import pytest
import torch
from torch import nn

from treadle.trainloop import freeze, parameter_groups, schedule


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"decay": "polynomial", "steps": 4, "power": 2}, [1, 9 / 16, 1 / 4, 1 / 16, 0, 0]),
        ({"decay": "cosine", "warmup": 1, "steps": 4, "floor": 0.2}, [0.5, 1, 0.8, 0.4, 0.2, 0.2]),
        ({"decay": "step", "milestones": [3, 1]}, [1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules(options, rates):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler = schedule(optimizer, **options)
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        optimizer.step()
        scheduler.step()


def test_groups_spare_norms_and_biases_and_take_rates_by_name():
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "header": nn.Linear(2, 2), "norm": nn.LayerNorm((2, 2))})
    freeze(model, ["header.bias"])
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1, rates={"head": 5.0}), lr=1.0)
    found = {
        names[each]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for each in group["params"]
    }
    assert found == {
        "head.weight": (5, 0.1),
        "head.bias": (5, 0),
        "header.weight": (1, 0.1),
        "norm.weight": (1, 0),
        "norm.bias": (1, 0),
    }
    with pytest.raises(ValueError, match=r"'haed'\. The nearest is 'head'"):
        freeze(model, ["haed"])


def test_commands_and_configs_do_not_import_torch():
    code = "import sys, treadle.trainloop.cli, treadle.trainloop.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

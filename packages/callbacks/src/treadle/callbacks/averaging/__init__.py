"""Averaging a model's weights over the steps of a run.

average.py       `WeightAverage`: the averaged tensors, and how they are updated and put into the model.
ema.py           `EMA`: one average, which the run validates with.
post_hoc_ema.py  `PostHocEMA`: several averages, from whose snapshots any other can be made after training.
snapshots.py     writes, finds and blends those snapshots.
"""

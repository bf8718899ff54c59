"""The subcommands. Each imports torch only once it runs, so that `--help` is quick.

options.py      the options that several of them share.
generate.py     `flowaudio generate`; list_file.py reads the table of its `--list`.
app.py          `flowaudio app`.
extract.py      `flowaudio extract`, the first stage of training.
train.py        `flowaudio train`.
evaluate.py     `flowaudio evaluate`.
reconstruct.py  `flowaudio reconstruct`.
export.py       `flowaudio export`.
"""

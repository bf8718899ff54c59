"""What lies behind the public modules `cli` and `config`, for commands that train a model.

config_text.py  reads the YAML files and `key=value` arguments that people type.
train.py        the `train` subcommand.
run_folder.py   `RunFolder`: claims the folder of a run, checks that a resume is safe, and writes the results.
"""

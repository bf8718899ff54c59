"""What the commands that train a model need, beyond the public modules `cli` and `config`.

config_text.py  reads the YAML files and `key=value` arguments that people type.
run_folder.py   `RunFolder`: claims the folder of a run, checks that a resume is safe, and writes the results.
signals.py      ends a command with status 75 when a job scheduler signals it.
"""

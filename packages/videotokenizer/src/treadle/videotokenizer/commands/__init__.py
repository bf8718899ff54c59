"""The subcommands of `videotokenizer`. Adding one to the parser imports nothing heavy, so that `--help` is quick.

coding.py           the options of `encode`, `decode` and `reconstruct`.
coding_handlers.py  what those three do.
encode_set.py       what `encode` does for a training set.
tasks.py            pairs their inputs with outputs, and shares the files among ranks.
resuming.py         tells whether an earlier `encode` has made an output.
file_coder.py       takes one file through the tokenizer.
train.py            `train`.
evaluate.py         `evaluate`.
export.py           `export`.
idle_flags.py       names the flags that do nothing for the inputs.
shared.py           the options and the printing of results that several subcommands share.
"""

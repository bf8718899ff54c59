"""The subcommands of `videotokenizer`. Adding one to the parser imports nothing heavy, so that `--help` is quick.

coding.py           the options of `encode`, `decode` and `reconstruct`.
coding_handlers.py  what those three do.
tasks.py            pairs their inputs with outputs, and shares the files among ranks.
file_coder.py       takes one file through the tokenizer.
heap.py             keeps the memory of a long job from growing.
train.py            `train`.
evaluate.py         `evaluate`.
export.py           `export`.
shared.py           the options and the table of scores that several subcommands share.
"""

"""Training on several ranks.

ranks.py       `Ranks`: joins the other processes and exchanges small values. `DataParallel`: who shares the batches.
failures.py    ends every rank when one of them fails.
placement.py   moves the model to its device, and chooses its strategy.
strategy.py    `Strategy`: runs the forward and backward passes in one process.
ddp.py         the strategy that keeps a whole copy of the model on each rank.
fsdp.py        the strategy that shards the model among the ranks.
tensors.py     broadcasts tensors, and gathers sharded ones.
batch_norm.py  batch norm over all ranks, on the CPU.
"""

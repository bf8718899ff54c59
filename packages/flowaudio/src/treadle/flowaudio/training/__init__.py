"""The training recipe, composed from trainloop, callbacks and checkpointing."""

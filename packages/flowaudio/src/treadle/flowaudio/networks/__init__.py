"""Plain modules with the keys of MMAudio's checkpoints. They know nothing of files, model configs or the loop."""

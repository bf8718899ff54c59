"""Finding a model's files, and reading them into weights with the published keys. Nothing in a file is ever run."""

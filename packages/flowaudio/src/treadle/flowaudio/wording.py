def counted(count: int, noun: str) -> str:
    """Return "1 clip" or "2 clips", for a message."""
    return f"{count} {noun}{'' if count == 1 else 's'}"

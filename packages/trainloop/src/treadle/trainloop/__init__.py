"""A PyTorch training loop that can be killed at any instant and resumes bit for bit."""

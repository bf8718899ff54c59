"""The convolutions that the networks run, and faster forms of them for wide layers on a CPU.

convolution.py        `convolve`, the one function that networks call.
switch.py             decides whether a layer takes a tuned kernel or plain torch.
winograd.py           the tuned kernels for coding, which keep no gradients.
winograd_training.py  the tuned kernels for training.
"""

"""The convolutions and norms that the networks run, and faster forms of them for wide layers on a CPU.

convolution.py        the convolutions that networks call.
norms.py              the norms that networks call.
elementwise.py        their activation, skip connection and copies.
memory.py             hands the memory of one activation on to the next.
plain.py              the convolutions in plain torch, for any device and type.
switch.py             decides whether a layer takes a tuned kernel or plain torch.
transforms.py         the sums on each side of Winograd's products, as eager operations.
fused.py              the same sums as compiled loops, for `torch.compile`.
winograd.py           the tuned kernels for coding, which keep no gradients.
winograd_training.py  the tuned kernels for training layers over space or over time.
winograd_3d.py        the tuned kernel for training layers over both at once.
"""

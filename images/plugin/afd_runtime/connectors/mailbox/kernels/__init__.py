"""The Triton kernels of both ends. Only a process with a GPU imports them."""

"""The Triton kernels. They put the same bytes on the wire as the C++ ones, and compute the same bits.

`steps.py` binds them to a buffer. In the kernels, `F` is the compile-time `Spec`, `s` the `Launch` and `a` the step's
arguments. Every address is an int64, and becomes a pointer where it is used.
"""

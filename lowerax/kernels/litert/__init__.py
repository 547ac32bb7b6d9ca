"""LiteRT's int8 arithmetic, byte for byte: that of XNNPACK, and that of the reference kernels."""

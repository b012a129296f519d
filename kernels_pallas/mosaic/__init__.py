"""What the Mosaic GPU kernels share: register tiles, copies, the matrix product and the launch."""

"""Speed: graph capture, compilation and fused kernels. The torch layers stay the definition."""

"""Recurrent layers: the gated delta rule, the scan of Mamba-2 and the short convolution."""

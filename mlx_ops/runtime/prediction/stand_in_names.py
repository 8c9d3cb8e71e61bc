"""The functions of MLX that have a stand-in during a dry run."""

NOT_EXPORTED = ("scaled_dot_product_attention", "gated_delta_update")
PRODUCTS = ("gather_mm", "gather_qmm")  # The gradients of their weights are not exported either.
FUSED_ON_A_GPU = ("rms_norm", "layer_norm", "rope")
REPLACED = {"checkpoint", "contiguous", "vjp", *NOT_EXPORTED, *PRODUCTS, *FUSED_ON_A_GPU}

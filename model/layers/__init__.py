"""The modules of the decoder. Each loads its weights in its constructor, and its `forward` calls only ops.

Every `forward` takes `ops`: the backend that packed the weights, or an interceptor in front of it. Shapes use the
letters of `kernels/ops.py`: T tokens, C hidden size, H heads, G groups, R latent, D no-RoPE, E RoPE and V value width.
"""

"""The transformer block, the vision encoder and their kernels.

Tensor names end in their shape, here and in the other packages:

    B images              T tokens (of a pack, or of one row of a batch)    P patches of a pack
    N patches of an image D model width         H attention heads           d head width
    C another width       E experts             k active experts per token  R expert rows (T times k)
    F rotary pairs        Q text queries        K proposals                 M targets or masks
    Y, X map rows and columns                   A anchors                   V vocabulary
    S context tokens, or proposals kept for reranking                       E also the text embedding width

Modules that are documented with a leading T also accept (B, T) there.
"""

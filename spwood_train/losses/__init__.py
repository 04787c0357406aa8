"""The losses of equations 1 to 8 of the SPWOOD paper, and target assignment.

Shapes use B for the batch size, L for locations and N for target slots. Boxes are as in
`spwood_train.modeling`, in the pixels of the augmented tile. The losses run inside a CUDA graph,
so no shape or branch depends on a tensor's values.
"""

"""What EXL3 stores: codebooks, the packing of codes, the rotations, and the weights that they define."""

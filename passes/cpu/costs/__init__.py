"""What a schedule would cost, and the geometry of tiles and vectors that the passes and the code generator share."""

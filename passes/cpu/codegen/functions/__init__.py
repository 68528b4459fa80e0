"""The C library's functions, in arithmetic that vector units have.

The polynomials are minimax fits of the relative error on the stated ranges, lowest power first, and are good to a few
units in the last place. A `seldom` hands the arguments that they do not reach to the library, lane by lane.
"""

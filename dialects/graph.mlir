// The graph dialect: values, not memory. IRDL checks the form of an op, and graph.py its shapes and types.
// Concatenation is `tensor.concat`, since a variadic IRDL operand has one type for all its values.
irdl.dialect @graph {
  // Every element is `value`.
  irdl.operation @full {
    %result = irdl.base "!builtin.tensor"
    %value = irdl.any
    irdl.results(result: %result)
    irdl.attributes {"value" = %value}
  }

  // Element `i` is `map(i)`, an int64 that may also depend on the run-time sizes.
  irdl.operation @index {
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    irdl.results(result: %result)
    irdl.attributes {"map" = %map}
  }

  // Elementwise ops broadcast their operands as NumPy does. elementwise.py lists the functions.
  irdl.operation @unary {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %fn = irdl.base "#builtin.string"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"fn" = %fn}
  }
  irdl.operation @binary {
    %lhs = irdl.base "!builtin.tensor"
    %rhs = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %fn = irdl.base "#builtin.string"
    irdl.operands(lhs: %lhs, rhs: %rhs)
    irdl.results(result: %result)
    irdl.attributes {"fn" = %fn}
  }
  irdl.operation @select {
    %condition = irdl.base "!builtin.tensor"
    %lhs = irdl.base "!builtin.tensor"
    %rhs = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(condition: %condition, lhs: %lhs, rhs: %rhs)
    irdl.results(result: %result)
  }
  irdl.operation @cast {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(input: %input)
    irdl.results(result: %result)
  }

  // clamp(round(input * factor) + zero, least, greatest), as an integer. A NaN gives `least`.
  irdl.operation @quantize {
    %input = irdl.base "!builtin.tensor"
    %factor = irdl.base "!builtin.tensor"
    %zero = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %least = irdl.base "#builtin.integer"
    %greatest = irdl.base "#builtin.integer"
    irdl.operands(input: %input, factor: %factor, zero: %zero)
    irdl.results(result: %result)
    irdl.attributes {"least" = %least, "greatest" = %greatest}
  }

  // (values - zero) * scale, in float32, whatever the operands' types. Lowering computes it where it is read.
  irdl.operation @dequantize {
    %values = irdl.base "!builtin.tensor"
    %scale = irdl.base "!builtin.tensor"
    %zero = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(values: %values, scale: %scale, zero: %zero)
    irdl.results(result: %result)
  }

  // Stored integers as floats. A byte holds one; an int32 holds eight neighbours along the axis, each from 0 to 15,
  // the first in its lowest bits. Lowering computes it where it is read.
  irdl.operation @unpack {
    %stored = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(stored: %stored)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  // Views only change indexing. The result's type gives the new shape.
  irdl.operation @reshape {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(input: %input)
    irdl.results(result: %result)
  }
  irdl.operation @transpose {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %permutation = irdl.any
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"permutation" = %permutation}
  }

  // Element `i` is `input[map(i)]`: broadcasts, slices, flips, windows and diagonals.
  irdl.operation @view {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %map = irdl.base "#builtin.affine_map"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"map" = %map}
  }

  // Element `i` is `input[i - low]`, or `value` outside the input.
  irdl.operation @pad {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %low = irdl.any
    %value = irdl.any
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"low" = %low, "value" = %value}
  }

  // The reduced axes stay, with size 1.
  irdl.operation @reduce {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %combiner = irdl.base "#builtin.string"
    %axes = irdl.any
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"combiner" = %combiner, "axes" = %axes}
  }

  // Inclusive running reduction.
  irdl.operation @scan {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %combiner = irdl.base "#builtin.string"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"combiner" = %combiner, "axis" = %axis}
  }

  // The positions, as int64, of the first elements along the axis in stable sorted order. A NaN is the greatest.
  irdl.operation @sort {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    %descending = irdl.base "#builtin.integer"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis, "descending" = %descending}
  }

  // The leading dimensions broadcast. 16-bit floats give float32, and uint8 by int8 gives int32, as in a convolution.
  irdl.operation @matmul {
    %lhs = irdl.base "!builtin.tensor"
    %rhs = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(lhs: %lhs, rhs: %rhs)
    irdl.results(result: %result)
  }

  // [rows, inputs] by a matrix of blocks, which may be padded, plus a bias. `tile` has the fields of a sparse_tiles.Tile.
  // The blocks from `starts[i]` to `starts[i + 1]` give the outputs of list `i`, and `columns` has their places in it.
  // The zero blocks follow the last list, in the same order, and are multiplied only by rows that are not all finite.
  irdl.operation @sparse_matmul {
    %input = irdl.base "!builtin.tensor"
    %values = irdl.base "!builtin.tensor"
    %columns = irdl.base "!builtin.tensor"
    %starts = irdl.base "!builtin.tensor"
    %bias = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %tile = irdl.any
    irdl.operands(input: %input, values: %values, columns: %columns, starts: %starts, bias: %bias)
    irdl.results(result: %result)
    irdl.attributes {"tile" = %tile}
  }

  // [rows, inputs] by [groups, inputs, outputs], or by [groups, outputs, inputs] if `transposed`. Group `i` has the rows
  // from `ends[i - 1]` to `ends[i]`, which is checked at run time. The rows after the last group give zeros.
  irdl.operation @grouped_matmul {
    %input = irdl.base "!builtin.tensor"
    %weights = irdl.base "!builtin.tensor"
    %ends = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %transposed = irdl.any
    irdl.operands(input: %input, weights: %weights, ends: %ends)
    irdl.results(result: %result)
    irdl.attributes {"transposed" = %transposed}
  }

  // The steps of a cell from cells.py. `projected` is [steps, batch, gates * units], the inputs' part of each gate, and
  // `weights` is [blocks, units, gates, 16], for 16 units in each block. `first` has the states to start from. The result
  // holds the hidden state before each step, and then the last states.
  irdl.operation @recurrence {
    %projected = irdl.base "!builtin.tensor"
    %weights = irdl.base "!builtin.tensor"
    %bias = irdl.base "!builtin.tensor"
    %first = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %cell = irdl.base "#builtin.string"
    irdl.operands(projected: %projected, weights: %weights, bias: %bias, first: %first)
    irdl.results(result: %result)
    irdl.attributes {"cell" = %cell}
  }

  // [batch, channels, ...] with [filters, channels / groups, ...]. The result's shape implies the high padding.
  irdl.operation @conv {
    %input = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %strides = irdl.any
    %low = irdl.any
    %dilations = irdl.any
    irdl.operands(input: %input, weight: %weight)
    irdl.results(result: %result)
    irdl.attributes {"strides" = %strides, "low" = %low, "dilations" = %dilations}
  }

  // The gradient of a convolution's weight, from its input and its result's gradient, with the window as one axis:
  // [filters, channels / groups, taps].
  irdl.operation @conv_filters {
    %input = irdl.base "!builtin.tensor"
    %gradient = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %window = irdl.any
    %strides = irdl.any
    %low = irdl.any
    %dilations = irdl.any
    %groups = irdl.base "#builtin.integer"
    irdl.operands(input: %input, gradient: %gradient)
    irdl.results(result: %result)
    irdl.attributes {"window" = %window, "strides" = %strides, "low" = %low, "dilations" = %dilations, "groups" = %groups}
  }

  // Windows over the last axes. Positions outside the input take no part.
  irdl.operation @pool {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %combiner = irdl.base "#builtin.string"
    %window = irdl.any
    %strides = irdl.any
    %low = irdl.any
    %dilations = irdl.any
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"combiner" = %combiner, "window" = %window, "strides" = %strides, "low" = %low, "dilations" = %dilations}
  }

  // (x - mean) / sqrt(variance + epsilon), or x / sqrt(mean(x * x) + epsilon) unless centered.
  irdl.operation @normalize {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axes = irdl.any
    %epsilon = irdl.base "#builtin.float"
    %centered = irdl.base "#builtin.integer"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"axes" = %axes, "epsilon" = %epsilon, "centered" = %centered}
  }
  irdl.operation @softmax {
    %input = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(input: %input)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  // softmax(query key' * scale + mask) value, on [batch, heads, tokens, features]. Keys may have fewer heads.
  // A query whose scores are all -inf gives zeros.
  irdl.operation @attention {
    %query = irdl.base "!builtin.tensor"
    %key = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %mask = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %scale = irdl.base "#builtin.float"
    %causal = irdl.base "#builtin.integer"
    irdl.operands(query: %query, key: %key, value: %value, mask: %mask)
    irdl.results(result: %result)
    irdl.attributes {"scale" = %scale, "causal" = %causal}
  }

  // Element `i` is `input[i with indices[i] at axis]`. An index outside the axis is a run-time error.
  irdl.operation @gather {
    %input = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(input: %input, indices: %indices)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  // A copy of the input, into which `updates[i]` is combined at `i with indices[i] at axis`, in order.
  // The indices broadcast to the shape of the updates.
  irdl.operation @scatter {
    %input = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %updates = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %combiner = irdl.base "#builtin.string"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(input: %input, indices: %indices, updates: %updates)
    irdl.results(result: %result)
    irdl.attributes {"combiner" = %combiner, "axis" = %axis}
  }

  // A scatter into the view of the input that `map` gives, for a result that may share the input's memory:
  // `updates[i]` is combined at `map(i with indices[i] at axis)`, which must be inside the input.
  irdl.operation @update {
    %input = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %updates = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %combiner = irdl.base "#builtin.string"
    %axis = irdl.base "#builtin.integer"
    %map = irdl.base "#builtin.affine_map"
    irdl.operands(input: %input, indices: %indices, updates: %updates)
    irdl.results(result: %result)
    irdl.attributes {"combiner" = %combiner, "axis" = %axis, "map" = %map}
  }
}

"""From a call to a plan: TorchDynamo's graph, then ATen operators, then compiled parts with PyTorch between them."""

"""Text generation with transformers' models. It is imported only when one of those is compiled."""

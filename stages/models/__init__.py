"""Models as they are stored: their files, their architectures, and the tensors that make them."""

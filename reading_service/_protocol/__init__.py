"""What the training process and its workers say to each other, and how it is pickled."""

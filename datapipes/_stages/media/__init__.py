"""What the stages for images, audio and video share: finding a file in a sample, and opening it."""

"""The encoders of images and video. `families` says which model has which."""

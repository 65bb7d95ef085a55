"""What runs a sensor and its stages, in training and on the robot."""

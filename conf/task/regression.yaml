# Mean squared error, with mean absolute error.
name: regression

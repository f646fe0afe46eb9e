# Cross-entropy and accuracy, on integer labels of any rank; -1 is ignored.
name: classification

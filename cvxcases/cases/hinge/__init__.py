"""Linear hinge-loss problems: the linear SVM and the robust classifiers."""

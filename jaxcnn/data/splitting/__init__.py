"""Groups of dependent examples, and the hold-outs and folds that keep them whole."""

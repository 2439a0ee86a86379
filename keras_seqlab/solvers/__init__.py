"""Functions that train a model in place of `fit`, for methods that need the loss or its curvature."""

from keras_seqlab.solvers.line_search import conjugate_gradient, lbfgs
from keras_seqlab.solvers.meta_descent import stochastic_meta_descent
from keras_seqlab.solvers.resilient import rprop

__all__ = ["conjugate_gradient", "lbfgs", "rprop", "stochastic_meta_descent"]

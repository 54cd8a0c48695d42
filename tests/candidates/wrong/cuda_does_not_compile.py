"""It uses a name that does not exist."""

from _cuda import model_with

ModelNew = model_with("does_not_compile", "y[i] = sum;", "y[i] = summ;")

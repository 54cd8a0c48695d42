"""It reads the bias without asking whether there is one."""

from _cuda import model_with

ModelNew = model_with("illegal_address", "bias ? bias[channel] : 0", "bias[channel]")
